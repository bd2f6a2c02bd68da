# Where macOS has the libraries. Homebrew keeps its curl, libedit and zlib out of the usual folders.
set(origin @loader_path)
execute_process(COMMAND brew --prefix OUTPUT_VARIABLE homebrew OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(homebrew)
  list(APPEND CMAKE_PREFIX_PATH ${homebrew} ${homebrew}/opt/curl ${homebrew}/opt/libedit ${homebrew}/opt/zlib)
  add_link_options(LINKER:-rpath,${homebrew}/lib) # for Vulkan's loader, which is opened at run time
endif()
