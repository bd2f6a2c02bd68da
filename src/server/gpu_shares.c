#include "server/gpu_shares.h"

#include <stdbool.h>

#include "base/util.h"

void gpu_shares_divide(const uint64_t *needs, int count, uint64_t room, uint64_t *shares) {
    uint64_t total = 0, small = 0, users = 0;
    for (int i = 0; i < count; i++) {
        bool is_small = small + needs[i] <= room / 4;
        total += needs[i];
        users += needs[i] > 0;
        small += is_small ? needs[i] : 0;
        shares[i] = is_small ? needs[i] : UINT64_MAX;
    }
    for (int i = 0; i < count; i++) {
        if (needs[i] && total <= room)
            shares[i] = needs[i] + (room - total) / users;
        else if (shares[i] == UINT64_MAX)
            shares[i] = needs[i] < room ? MAX(needs[i], room - small) : room - small;
    }
}
