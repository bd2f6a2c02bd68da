# The MPI module, libingot-mpi.so.
# -DINGOT_MPI=ON or OFF decides. What is found is not cached, since `make test` may install MPI after a first build.
if(NOT DEFINED INGOT_MPI)
  find_package(MPI QUIET COMPONENTS C)
  set(INGOT_MPI ${MPI_C_FOUND})
endif()
if(NOT INGOT_MPI)
  return()
endif()
find_package(MPI REQUIRED COMPONENTS C)

add_library(ingot-mpi MODULE src/cluster/module/mpi.c)
target_link_libraries(ingot-mpi PRIVATE ingot_core MPI::MPI_C)
if(NOT APPLE)
  target_link_options(ingot-mpi PRIVATE LINKER:--as-needed)
endif()
