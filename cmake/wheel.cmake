# What scikit-build-core puts in a wheel, beside the files of python/ingot. The folders are those of an install, so
# the same RUNPATHs hold. A wheel has no links, so each library goes under the name that it is opened by.
set(in_wheel COMPONENT wheel EXCLUDE_FROM_ALL)
install(TARGETS ingot_installed RUNTIME DESTINATION ingot/bin ${in_wheel})
install(PROGRAMS $<TARGET_FILE:libingot_installed> DESTINATION ingot/lib RENAME libingot.so ${in_wheel})

# The MPI module stays out, since it works only with the MPI that it was built for.
foreach(module ingot-cuda ingot-vulkan)
  if(TARGET ${module})
    install(TARGETS ${module} LIBRARY DESTINATION ingot/lib/ingot ${in_wheel})
  endif()
endforeach()

# Calibration loads OpenBLAS with dlopen(), so auditwheel would not see that it is needed.
option(INGOT_BUNDLE_BLAS "Put OpenBLAS in the wheel" OFF)
if(INGOT_BUNDLE_BLAS)
  find_library(INGOT_OPENBLAS libopenblas.so.0 REQUIRED)
  file(REAL_PATH ${INGOT_OPENBLAS} openblas)
  install(PROGRAMS ${openblas} DESTINATION ingot/lib/ingot RENAME libopenblas.so.0 ${in_wheel})
endif()
