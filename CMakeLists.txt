# Builds pymask._C. setup.py drives this file and chooses the options.
cmake_minimum_required(VERSION 3.24)
project(pymask LANGUAGES CXX)

set(PYMASK_CUDA_ARCHS "" CACHE STRING "GPUs to compile for, such as sm_90;compute_90. Empty: no CUDA")
option(PYMASK_WERROR "Make warnings errors" OFF)

include(csrc/extension.cmake)
pymask_add_extension(_C "${PYMASK_CUDA_ARCHS}")

if(PYMASK_CUDA_ARCHS)
  list(TRANSFORM PYMASK_CUDA_ARCHS REPLACE "sm_(.+)" "\\1-real" OUTPUT_VARIABLE architectures)
  list(TRANSFORM architectures REPLACE "compute_(.+)" "\\1-virtual")
  set(CMAKE_CUDA_ARCHITECTURES ${architectures})
  enable_language(CUDA)
  target_sources(_C PRIVATE ${PYMASK_CUDA_SOURCES})
  # A private, static CUDA runtime imports without a driver and cannot clash with torch's.
  set_target_properties(_C PROPERTIES
    CUDA_ARCHITECTURES "${architectures}" CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
  target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)
  if(PYMASK_WERROR)
    target_compile_options(_C PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>)
  endif()
endif()
