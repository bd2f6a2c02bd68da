#include "base/json_big.h"

#include <float.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    KEY_SIZE = 24,
    SWEEP_SLACK = 64,
};

/* Maps a real's address to [the real, its digits]. The table's reference keeps the address from being reused,
 * and an entry is dropped once that reference is the last. */
static json_t *table;
static size_t sweep_size;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static const char *key_of(const json_t *real, char key[KEY_SIZE]) {
    snprintf(key, KEY_SIZE, "%p", (const void *)real);
    return key;
}

/* Runs each time that the table has doubled, so it costs a constant time for each entry. */
static void sweep(void) {
    const char *key;
    json_t *entry;
    void *next;
    json_object_foreach_safe(table, next, key, entry) {
        if (__atomic_load_n(&json_array_get(entry, 0)->refcount, __ATOMIC_ACQUIRE) == 1)
            json_object_del(table, key);
    }
    sweep_size = 2 * json_object_size(table) + SWEEP_SLACK;
}

bool json_big_set(json_t *real, const char *digits) {
    char key[KEY_SIZE];
    json_real_set(real, fmax(-DBL_MAX, fmin(strtod(digits, NULL), DBL_MAX)));
    json_t *entry = json_pack("[O, s]", real, digits);
    pthread_mutex_lock(&lock);
    if (!table)
        table = json_object();
    if (json_object_size(table) >= sweep_size)
        sweep();
    bool ok = json_object_set_new_nocheck(table, key_of(real, key), entry) == 0;
    pthread_mutex_unlock(&lock);
    return ok;
}

const char *json_big_digits(const json_t *value) {
    if (fabs(json_real_value(value)) < 0x1p63)
        return NULL;
    char key[KEY_SIZE];
    pthread_mutex_lock(&lock);
    const char *digits = json_string_value(json_array_get(json_object_get(table, key_of(value, key)), 1));
    pthread_mutex_unlock(&lock);
    return digits;
}

int compare_decimal_integers(const char *a, const char *b) {
    if ((*a == '-') != (*b == '-'))
        return *a == '-' ? -1 : 1;
    size_t a_size = strlen(a), b_size = strlen(b);
    int order = a_size == b_size ? strcmp(a, b) : a_size < b_size ? -1 : 1;
    return *a == '-' ? -order : order;
}
