# The MPI module, libingot-mpi.so.
if(NOT DEFINED INGOT_MPI)
  find_package(MPI QUIET COMPONENTS C)
endif()
option(INGOT_MPI "Build the module that serves a model from several machines" ${MPI_C_FOUND})
if(NOT INGOT_MPI)
  return()
endif()
find_package(MPI REQUIRED COMPONENTS C)

add_library(ingot-mpi MODULE src/cluster/module/mpi.c)
target_link_libraries(ingot-mpi PRIVATE ingot_core MPI::MPI_C)
target_link_options(ingot-mpi PRIVATE LINKER:--as-needed)
set_target_properties(ingot-mpi PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
