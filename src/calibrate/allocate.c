#include "calibrate/allocate.h"

#include <stdlib.h>

#include "base/util.h"

enum {
    SLICES = 1 << 15, /* the knapsack counts the spare bytes in this many equal units */
};

static const offer *chosen(const menu *m) {
    return &m->offers[m->chosen];
}

uint64_t allocated_bytes(const menu *menus, size_t count) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += chosen(&menus[i])->bytes;
    return bytes;
}

/* Returns the most bytes that the menu could use. */
static uint64_t choose_smallest(menu *m) {
    uint64_t most = 0;
    m->chosen = 0;
    for (int k = 0; k < m->count; k++) {
        const offer *o = &m->offers[k];
        if (o->bytes < chosen(m)->bytes || (o->bytes == chosen(m)->bytes && o->cost < chosen(m)->cost))
            m->chosen = k;
        most = MAX(most, o->bytes);
    }
    return most;
}

static uint64_t extra_slices(const menu *m, int k, uint64_t slice) {
    return CEIL_DIV(m->offers[k].bytes - chosen(m)->bytes, slice);
}

/* least[s] is the least cost of the menus so far within s slices; this takes one more menu in. */
static void add_menu(const menu *m, uint64_t slice, size_t slices, double *least, uint8_t *choices) {
    uint64_t extra[MENU_MAX_OFFERS];
    for (int k = 0; k < m->count; k++)
        extra[k] = extra_slices(m, k, slice);
    for (size_t s = slices + 1; s-- > 0;) {
        double best = least[s] + chosen(m)->cost;
        choices[s] = (uint8_t)m->chosen;
        for (int k = 0; k < m->count; k++) {
            if (extra[k] <= s && least[s - extra[k]] + m->offers[k].cost < best) {
                best = least[s - extra[k]] + m->offers[k].cost;
                choices[s] = (uint8_t)k;
            }
        }
        least[s] = best;
    }
}

/* Slices round sizes up, which leaves a few bytes for the best change that still fits. */
static bool improve_one(menu *menus, size_t count, uint64_t budget) {
    uint64_t spare = budget - allocated_bytes(menus, count);
    menu *best = NULL;
    int best_offer = 0;
    double best_gain = 0;
    for (menu *m = menus; m < menus + count; m++) {
        for (int k = 0; k < m->count; k++) {
            double gain = chosen(m)->cost - m->offers[k].cost;
            if (gain > best_gain && m->offers[k].bytes <= chosen(m)->bytes + spare) {
                best = m;
                best_offer = k;
                best_gain = gain;
            }
        }
    }
    if (best)
        best->chosen = best_offer;
    return best != NULL;
}

bool allocate_types(menu *menus, size_t count, uint64_t budget, error *err) {
    uint64_t most = 0;
    for (size_t i = 0; i < count; i++)
        most += choose_smallest(&menus[i]);
    budget = MIN(budget, most);
    uint64_t smallest = allocated_bytes(menus, count);
    if (budget <= smallest)
        return true;
    uint64_t slice = CEIL_DIV(budget - smallest, SLICES);
    size_t slices = (budget - smallest) / slice;
    double *least = calloc(slices + 1, sizeof *least);
    uint8_t *choices = calloc(count, slices + 1);
    bool ok = (least && choices) || fail_memory(err);
    for (size_t i = 0; ok && i < count; i++)
        add_menu(&menus[i], slice, slices, least, choices + i * (slices + 1));
    for (size_t i = count, left = slices; ok && i-- > 0;) {
        int k = choices[i * (slices + 1) + left];
        left -= extra_slices(&menus[i], k, slice);
        menus[i].chosen = k;
    }
    free(least);
    free(choices);
    for (bool improving = ok; improving;)
        improving = improve_one(menus, count, budget);
    return ok;
}
