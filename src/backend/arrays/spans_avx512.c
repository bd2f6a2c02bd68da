#define RUN_SPANS run_spans_avx512
#include "backend/arrays/host_spans.h"
