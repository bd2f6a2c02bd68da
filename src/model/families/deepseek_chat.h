/* DeepSeek publishes V3.2 and V4 with a Python encoder in place of a chat template. These write its prompts.
 */
#pragma once

extern const char deepseek_v32_template[], deepseek_v4_template[];
