/* What decoding showed about the latest image files. A client sends a conversation's images again with every
 * turn, and this spares decoding them again. */
#pragma once

#include <pthread.h>

#include "base/sha256.h"
#include "model/vision/tower.h"

enum {
    IMAGE_MEMO_FILES = 4096,
};

typedef struct image_facts {
    digest key;
    uint64_t pixels;      /* that its header announces, if they are within the limit */
    vision_layout layout; /* if it can be read */
    char damage[160];     /* otherwise, why not */
} image_facts;

/* An LRU cache that any thread may use. Initialise the lock, and zero the rest. */
typedef struct image_memo {
    pthread_mutex_t lock;
    uint64_t clock;
    int count;
    struct image_memo_entry {
        image_facts facts;
        uint64_t last_use;
    } entries[IMAGE_MEMO_FILES];
} image_memo;

/* Fills in the rest of *facts from its key, or is false. */
bool image_memo_recall(image_memo *self, image_facts *facts);
void image_memo_remember(image_memo *self, const image_facts *facts);
