# The sources and flags of the extension, shared with the harness that runs CUDA code on the CPU.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

set(PYMASK_CSRC ${CMAKE_CURRENT_LIST_DIR})
file(GLOB PYMASK_HOST_SOURCES CONFIGURE_DEPENDS
  ${PYMASK_CSRC}/python/*.cpp ${PYMASK_CSRC}/cpu/*.cpp ${PYMASK_CSRC}/runtime/*.cpp)
file(GLOB PYMASK_CUDA_SOURCES CONFIGURE_DEPENDS ${PYMASK_CSRC}/cuda/*.cu)

function(pymask_add_extension target cuda_archs)
  pybind11_add_module(${target} NO_EXTRAS ${PYMASK_HOST_SOURCES})
  # pybind11 takes most of these files' time, so they compile as one.
  file(GLOB bindings ${PYMASK_CSRC}/python/*.cpp)
  set_source_files_properties(${bindings} PROPERTIES UNITY_GROUP bindings)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  list(JOIN cuda_archs " " arch_names)
  target_include_directories(${target} PRIVATE ${PYMASK_CSRC})
  target_compile_features(${target} PRIVATE cxx_std_17)
  target_compile_definitions(${target} PRIVATE "PYMASK_CUDA_ARCHS=\"${arch_names}\"")
  # In every build, a switch that misses a relation is an error.
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Werror=switch;$<$<BOOL:${PYMASK_WERROR}>:-Werror>>")
  target_link_libraries(${target} PRIVATE ${CMAKE_DL_LIBS})
endfunction()
