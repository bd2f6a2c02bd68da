/* A sum over a workgroup of up to ROW_THREADS, whatever the size of its subgroups. */
shared float subgroup_sums[ROW_THREADS / 4];

float workgroup_sum(float mine) {
    float sum = subgroupAdd(mine);
    barrier();
    if (subgroupElect())
        subgroup_sums[gl_SubgroupID] = sum;
    barrier();
    sum = 0;
    for (uint i = 0; i < gl_NumSubgroups; i++)
        sum += subgroup_sums[i];
    return sum;
}
