pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

# unit/test_*.c are cmocka programs, and the other files in unit/ are what they share.
# tools/*.c are programs that the end-to-end tests drive, to reach what the command line does not show.
file(GLOB unit_sources CONFIGURE_DEPENDS unit/test_*.c)
file(GLOB support_sources CONFIGURE_DEPENDS unit/*.c)
file(GLOB tool_sources CONFIGURE_DEPENDS tools/*.c)
list(REMOVE_ITEM support_sources ${unit_sources})

add_library(test_support STATIC ${support_sources})
target_link_libraries(test_support PUBLIC ingot_core PkgConfig::CMOCKA)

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
