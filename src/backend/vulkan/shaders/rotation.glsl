/* Two padded heads in shared memory, and the rotation of CACHE_Q4_0. For workgroups of HEAD_THREADS. */
shared float heads[2 * SIZE];

void rotate(int first) {
    [[dont_unroll]] for (int distance = 1; distance < 32; distance *= 2) {
        for (int pair = int(gl_LocalInvocationID.x); pair < SIZE / 2; pair += HEAD_THREADS) {
            int i = first + pair / distance * 2 * distance + pair % distance;
            vec2 both = vec2(heads[i], heads[i + distance]) * (distance == 16 ? inversesqrt(32.0) : 1);
            heads[i] = both.x + both.y;
            heads[i + distance] = both.x - both.y;
        }
        barrier();
    }
}
