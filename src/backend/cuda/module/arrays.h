/* The GPU's array_device, for calibration. */
#pragma once

#include "backend/arrays.h"

array_device *cuda_open_arrays(error *err);
