pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

# unit/test_*.c are cmocka programs, and the other files in unit/ are what they share.
# tools/*.c are programs that the end-to-end tests drive, to reach what the command line does not show.
file(GLOB unit_sources CONFIGURE_DEPENDS unit/test_*.c)
file(GLOB support_sources CONFIGURE_DEPENDS unit/*.c)
file(GLOB tool_sources CONFIGURE_DEPENDS tools/*.c)
list(REMOVE_ITEM support_sources ${unit_sources})
if(APPLE) # its linker has no --wrap
  list(FILTER unit_sources EXCLUDE REGEX "/test_(world|ceiling_share)\\.c$")
endif()
list(FILTER unit_sources EXCLUDE REGEX test_vulkan)

add_library(test_support STATIC ${support_sources})
target_link_libraries(test_support PUBLIC ingot_core PkgConfig::CMOCKA)

set(CMAKE_INSTALL_RPATH ${origin}/..) # where the library and the modules are

add_custom_target(unit_tests)
foreach(file ${unit_sources} ${tool_sources})
  get_filename_component(name ${file} NAME_WE)
  add_executable(${name} ${file})
  target_link_libraries(${name} PRIVATE test_support)
  if(file IN_LIST unit_sources)
    add_dependencies(unit_tests ${name})
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES TIMEOUT 300)
  endif()
endforeach()
target_link_libraries(library_client PRIVATE libingot)
target_link_libraries(library_chat PRIVATE libingot)
if(NOT APPLE)
  target_link_options(test_world PRIVATE LINKER:--wrap=system_seconds)
  target_link_options(test_ceiling_share PRIVATE LINKER:--wrap=speed_measure)
endif()
target_compile_definitions(test_stored_states PRIVATE FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")

# The kernels' headers are C++, and this test compiles some of them for the host.
if(INGOT_CUDA)
  enable_language(CXX)
  find_package(CUDAToolkit REQUIRED)
  add_executable(test_cuda_layouts unit/test_cuda_layouts.cpp)
  set_target_properties(test_cuda_layouts PROPERTIES CXX_STANDARD 17)
  target_compile_options(test_cuda_layouts PRIVATE -O0 -Wall -Wextra -Wno-parentheses $<$<BOOL:${INGOT_WERROR}>:-Werror>)
  target_link_libraries(test_cuda_layouts PRIVATE test_support CUDA::toolkit)
  add_dependencies(unit_tests test_cuda_layouts)
  add_test(NAME test_cuda_layouts COMMAND test_cuda_layouts)
endif()

# e2e/test_vulkan.py runs this program, with the device and the validation layers that it finds.
if(TARGET ingot-vulkan)
  add_executable(test_vulkan unit/test_vulkan.c)
  target_link_libraries(test_vulkan PRIVATE test_support)
  add_dependencies(test_vulkan ingot-vulkan)
  add_library(failing_loader MODULE fake_gpu/failing_loader.c)
  target_include_directories(failing_loader SYSTEM PRIVATE ${VULKAN_HEADERS})
  target_link_libraries(failing_loader PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(failing_loader PROPERTIES OUTPUT_NAME vulkan SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY failing_loader)
endif()

# With this folder in LD_LIBRARY_PATH, a program finds a driver and a CUDA module that need no GPU.
add_library(fake_gpu MODULE fake_gpu/module.c unit/overlapping.c)
target_link_libraries(fake_gpu PRIVATE ingot_core)
set_target_properties(fake_gpu PROPERTIES OUTPUT_NAME ingot-cuda LIBRARY_OUTPUT_DIRECTORY fake_gpu_libraries)
add_custom_command(TARGET fake_gpu POST_BUILD
                   COMMAND ${CMAKE_COMMAND} -E create_symlink libingot-cuda.so fake_gpu_libraries/libcuda.so.1)

if(CMAKE_SYSTEM_NAME STREQUAL Linux) # the targets need its linker's --wrap
  add_subdirectory(fuzz)
endif()
