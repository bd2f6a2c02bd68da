#define RUN_SPANS run_spans_avx2
#include "backend/arrays/host_spans.h"
