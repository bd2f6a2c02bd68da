/* Cooperative matrices of the device's shape: f16 [M][K] times f16 [K][N] into f32 [M][N]. */
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require

layout(constant_id = 6) const int M = 16;
layout(constant_id = 7) const int N = 16;
layout(constant_id = 8) const int K = 16;
layout(constant_id = 9) const int LANES = 32; /* of a subgroup */

#define left_matrix coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA>
#define right_matrix coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB>
#define sum_matrix coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor
