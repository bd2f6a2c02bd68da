/* Spending a budget of bytes on tensors' types: a multiple-choice knapsack. */
#pragma once

#include "format/tensor.h"

enum {
    MENU_MAX_OFFERS = 18,
};

typedef struct offer {
    tensor_type type;
    uint64_t bytes;
    double cost;
} offer;

/* The ways to store one tensor: at least one, in any order. */
typedef struct menu {
    offer offers[MENU_MAX_OFFERS];
    int count;
    int chosen;
} menu;

/* Chooses from each menu so that the bytes stay within the budget and the sum of costs is least, to within a
 * small fraction of the budget. If nothing fits, it chooses the smallest of each. */
bool allocate_types(menu *menus, size_t count, uint64_t budget, error *err);
uint64_t allocated_bytes(const menu *menus, size_t count);
