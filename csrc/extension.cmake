# The sources and flags of the extension, shared with the harness that runs CUDA code on the CPU.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB PYMASK_HOST_SOURCES CONFIGURE_DEPENDS
  ${CMAKE_CURRENT_LIST_DIR}/*.cpp ${CMAKE_CURRENT_LIST_DIR}/cpu/*.cpp)
file(GLOB PYMASK_CUDA_SOURCES CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/cuda/*.cu)

function(pymask_add_extension target cuda_archs)
  pybind11_add_module(${target} NO_EXTRAS ${PYMASK_HOST_SOURCES})
  list(JOIN cuda_archs " " arch_names)
  target_compile_features(${target} PRIVATE cxx_std_17)
  target_compile_definitions(${target} PRIVATE "PYMASK_CUDA_ARCHS=\"${arch_names}\"")
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;$<$<BOOL:${PYMASK_WERROR}>:-Werror>>")
  target_link_libraries(${target} PRIVATE ${CMAKE_DL_LIBS})
endfunction()
