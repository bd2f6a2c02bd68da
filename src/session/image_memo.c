#include "session/image_memo.h"

#include <string.h>

bool image_memo_recall(image_memo *self, image_facts *facts) {
    pthread_mutex_lock(&self->lock);
    struct image_memo_entry *entry = self->entries, *end = entry + self->count;
    while (entry < end && memcmp(&entry->facts.key, &facts->key, sizeof facts->key) != 0)
        entry++;
    if (entry < end) {
        *facts = entry->facts;
        entry->last_use = ++self->clock;
    }
    pthread_mutex_unlock(&self->lock);
    return entry < end;
}

void image_memo_remember(image_memo *self, const image_facts *facts) {
    pthread_mutex_lock(&self->lock);
    int place = 0;
    if (self->count < IMAGE_MEMO_FILES) {
        place = self->count++;
    } else {
        for (int i = 1; i < IMAGE_MEMO_FILES; i++)
            if (self->entries[i].last_use < self->entries[place].last_use)
                place = i;
    }
    self->entries[place] = (struct image_memo_entry){*facts, ++self->clock};
    pthread_mutex_unlock(&self->lock);
}
