# The whole extension, with its .cu files compiled as C++ against the fakes in this folder.
cmake_minimum_required(VERSION 3.24)
project(pymask_simulator LANGUAGES CXX)

set(PYMASK_SOURCE "" CACHE PATH "The csrc folder to build")
option(PYMASK_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
set(PYMASK_NVCC "" CACHE STRING "The nvcc that makes the kernels' PTX. Empty: none is made")

include(${PYMASK_SOURCE}/extension.cmake)
pymask_add_extension(_C simulated)
set_source_files_properties(${PYMASK_CUDA_SOURCES} PROPERTIES LANGUAGE CXX)
target_sources(_C PRIVATE ${PYMASK_CUDA_SOURCES} fakes.cpp grid.cpp source_block.cpp ptx_block.cpp)
target_include_directories(_C PRIVATE .)
target_compile_options(_C PRIVATE -Wno-unknown-pragmas -fcf-protection=none -fno-strict-aliasing)
target_link_options(_C PRIVATE LINKER:--wrap=dlopen LINKER:--wrap=dlsym)
# The installed extension takes AVX2 on most machines, so this one tests the other path.
target_compile_definitions(_C PRIVATE PYMASK_BASELINE_ONLY)

if(PYMASK_SANITIZE)
  target_compile_options(_C PRIVATE -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_link_options(_C PRIVATE -fsanitize=address,undefined)
else()
  target_compile_options(_C PRIVATE -O2)
endif()

if(PYMASK_NVCC)
  set_source_files_properties(ptx_block.cpp PROPERTIES COMPILE_OPTIONS "-O3;-march=native")
  foreach(source ${PYMASK_CUDA_SOURCES})
    cmake_path(GET source STEM name)
    add_custom_command(OUTPUT ${name}.ptx DEPENDS ${source} DEPFILE ${name}.d
      COMMAND ${PYMASK_NVCC} -O3 -DNDEBUG -std=c++17 -arch=sm_90 -ptx -I${PYMASK_SOURCE}
              -MD -MF ${name}.d -o ${name}.ptx ${source})
    list(APPEND ptx_files ${name}.ptx)
  endforeach()
  add_custom_target(ptx DEPENDS ${ptx_files})
endif()
