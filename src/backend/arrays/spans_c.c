#define RUN_SPANS run_spans_c
#include "backend/arrays/host_spans.h"
