# What `make install` puts under the prefix. Every path in it is relative, so the tree can be moved.

install(TARGETS ingot_installed libingot_installed RUNTIME DESTINATION bin LIBRARY DESTINATION lib)
foreach(module ingot-cuda ingot-vulkan ingot-mpi)
  if(TARGET ${module})
    add_dependencies(program ${module})
    install(TARGETS ${module} LIBRARY DESTINATION lib/ingot)
  endif()
endforeach()

configure_file(cmake/ingot.pc.in generated/ingot.pc @ONLY)
install(FILES include/ingot.h DESTINATION include)
install(FILES ${CMAKE_BINARY_DIR}/generated/ingot.pc DESTINATION lib/pkgconfig)
install(FILES README.md LICENSE DESTINATION share/doc/ingot)
install(DIRECTORY docs examples DESTINATION share/doc/ingot)

# Installs what the program prints when it is given the remaining arguments.
function(install_printed name destination)
  set(file ${CMAKE_BINARY_DIR}/generated/${name})
  add_custom_command(OUTPUT ${file} COMMAND ingot ${ARGN} > ${file} DEPENDS ingot)
  target_sources(program PRIVATE ${file})
  install(FILES ${file} DESTINATION ${destination})
endfunction()

install_printed(ingot.1 share/man/man1 --man)
install_printed(ingot share/bash-completion/completions completions bash)
install_printed(_ingot share/zsh/site-functions completions zsh)
install_printed(ingot.fish share/fish/vendor_completions.d completions fish)
