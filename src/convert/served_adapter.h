/* Reads a LoRA adapter that is to run beside a model's weights, rather than be merged into them. */
#pragma once

#include "backend/program.h"
#include "base/arena.h"

/* `path` is a PEFT folder or one of llama.cpp's adapter GGUFs, and `model_path` a GGUF. All that *out points
 * to is in `mem`; its name is left to the caller. */
bool served_adapter_read(lora_adapter *out, const char *path, const char *model_path, arena *mem, error *err);
