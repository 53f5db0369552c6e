# Sets CMAKE_CUDA_COMPILER, if there is an nvcc, and CMAKE_CUDA_ARCHITECTURES.

if(NOT CMAKE_CUDA_COMPILER AND DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER "$ENV{CUDACXX}")
elseif(NOT CMAKE_CUDA_COMPILER)
  find_program(nvcc nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin
               NO_CACHE)
  if(NOT nvcc)
    return()
  endif()
  set(CMAKE_CUDA_COMPILER "${nvcc}")
endif()

execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE banner
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCH "release ([0-9.]+)" banner "${banner}")
if(CMAKE_MATCH_1 VERSION_LESS 12.0)
  message(FATAL_ERROR "The CUDA kernels need nvcc 12.0 or later, but ${CMAKE_CUDA_COMPILER} is "
                      "${CMAKE_MATCH_1}. Point CUDA_HOME at a newer toolkit, or leave the kernels "
                      "out with: pip install . -Ccmake.define.RDFML_CUDA=OFF")
endif()

if(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}")
elseif(NOT "$ENV{TORCH_CUDA_ARCH_LIST}" STREQUAL "")
  string(REGEX MATCHALL "[^ ;,]+" entries "$ENV{TORCH_CUDA_ARCH_LIST}")
  set(CMAKE_CUDA_ARCHITECTURES "")
  foreach(entry IN LISTS entries)
    if(NOT entry MATCHES "^([0-9]+)\\.([0-9][af]?)(\\+PTX)?$")
      message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST takes numbers such as 8.6 or 9.0+PTX, not ${entry}")
    elseif(CMAKE_MATCH_3)
      list(APPEND CMAKE_CUDA_ARCHITECTURES "${CMAKE_MATCH_1}${CMAKE_MATCH_2}")
    else()
      list(APPEND CMAKE_CUDA_ARCHITECTURES "${CMAKE_MATCH_1}${CMAKE_MATCH_2}-real")
    endif()
  endforeach()
elseif(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  # The toolkit's first architecture of each generation from Volta on, since that code also runs on
  # the rest of its generation. The newest one's PTX serves cards that are yet to come.
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-arch OUTPUT_VARIABLE listing
                  COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[0-9]+" known "${listing}")
  list(SORT known COMPARE NATURAL)
  set(next 70)
  foreach(number IN LISTS known)
    if(number GREATER_EQUAL next)
      list(APPEND CMAKE_CUDA_ARCHITECTURES "${number}-real")
      set(newest "${number}")
      math(EXPR next "${number} / 10 * 10 + 10")
    endif()
  endforeach()
  list(APPEND CMAKE_CUDA_ARCHITECTURES "${newest}-virtual")
endif()
message(STATUS "CUDA kernels: ${CMAKE_CUDA_COMPILER} for ${CMAKE_CUDA_ARCHITECTURES}")
