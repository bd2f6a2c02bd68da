#include "engine/images.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"

enum {
    REMEMBERED_IMAGES = 4096,
};

static bool check_images(const engine_request *request, const engine_model *parts, error *err) {
    if (!parts->input_embeds_width)
        return fail_as(err, ERROR_USAGE, "this model takes no images");
    if (request->prompt_logprobs)
        return fail_as(err, ERROR_USAGE, "a prompt with images has no log probabilities");
    int64_t end = 0;
    for (size_t i = 0; i < request->image_count; i++) {
        const image_span *span = &request->images[i];
        bool in_order = span->start >= end;
        end = span->start + (int64_t)span->height * span->width;
        if (!in_order || span->height < 1 || span->width < 1 || end > (int64_t)request->prompt_size ||
            !span->source)
            return fail_as(err, ERROR_USAGE,
                           "image %zu must have a source and lie within the prompt, after the one before it",
                           i);
        if (span->bidirectional &&
            (!parts->device->takes_ranges || end - span->start > parts->device->max_rows))
            return fail_as(
                err, ERROR_USAGE,
                "the tokens of image %zu attend to each other, which needs the CPU or CUDA, and a batch "
                "that holds them all",
                i);
    }
    return true;
}

bool images_copy(image_list *out, const engine_request *request, const engine_model *parts, arena *mem,
                 error *err) {
    if (!request->image_count)
        return true;
    if (!check_images(request, parts, err))
        return false;
    *out = (image_list){.marks = ARENA_NEW(mem, image_mark, request->image_count),
                        .feeds = ARENA_NEW(mem, struct image_feed, request->image_count),
                        .input_embeds_width = parts->input_embeds_width};
    if (!out->marks || !out->feeds)
        return fail_memory(err);
    for (; out->count < (int)request->image_count; out->count++) {
        const image_span *span = &request->images[out->count];
        out->marks[out->count] = (image_mark){span->start, span->height, span->width, span->identity};
        out->feeds[out->count] = (struct image_feed){
            span->source,      NULL, request->prompt[span->start], span->flat, span->bidirectional,
            span->windows_only};
        span->source->retain(span->source);
    }
    return true;
}

void images_release(image_list *list) {
    for (int i = 0; i < list->count; i++) {
        image_source *source = list->feeds[i].source;
        list->feeds[i] = (struct image_feed){0};
        if (source)
            source->release(source);
    }
}

/* From 1 up, or 0 if there is none to give. A remembered mark has its number in place of its start. */
static int32_t number_of(image_numbers *numbers, image_mark mark) {
    if (!numbers->recent)
        numbers->recent = calloc(REMEMBERED_IMAGES, sizeof *numbers->recent);
    if (!numbers->recent || numbers->issued == INT32_MAX)
        return 0;
    for (int i = 0; i < MIN(numbers->issued, REMEMBERED_IMAGES); i++) {
        mark.start = numbers->recent[i].start;
        if (memcmp(&numbers->recent[i], &mark, sizeof mark) == 0)
            return mark.start;
    }
    mark.start = numbers->issued + 1;
    numbers->recent[numbers->issued++ % REMEMBERED_IMAGES] = mark;
    return mark.start;
}

bool images_number(const image_list *list, image_numbers *numbers, int32_t *tokens) {
    bool distinct = true;
    for (int i = 0; i < list->count; i++) {
        int32_t number = number_of(numbers, list->marks[i]);
        image_mark_fill(&list->marks[i], number, tokens, INT_MAX);
        distinct &= number > 0;
    }
    return distinct;
}

void image_numbers_free(image_numbers *numbers) {
    free(numbers->recent);
}

static int first_missing(const image_list *list, int from) {
    int i = 0;
    while (i < list->count && (list->feeds[i].rows || image_mark_end(&list->marks[i]) <= from))
        i++;
    return i;
}

int images_ready_until(const image_list *list, int from) {
    int i = first_missing(list, from);
    return i < list->count ? MAX(list->marks[i].start, from) : INT_MAX;
}

bool images_ask(const image_list *list, int from) {
    image_source *source = list->feeds[first_missing(list, from)].source;
    return !source->ask || source->ask(source);
}

bool images_advance(image_list *list, int from, error *err) {
    struct image_feed *feed = &list->feeds[first_missing(list, from)];
    return feed->source->advance(feed->source, &feed->rows, err);
}

bidirectional_range images_next_range(const image_list *list, int from) {
    int i = 0;
    while (i < list->count && (!list->feeds[i].bidirectional || image_mark_end(&list->marks[i]) <= from))
        i++;
    if (i == list->count)
        return (bidirectional_range){0};
    return (bidirectional_range){list->marks[i].start, image_mark_end(&list->marks[i]),
                                 list->feeds[i].windows_only};
}

void images_describe(const image_list *list, int position, int rows, int32_t *tokens,
                     const float **input_embeds, int32_t *mrope_positions) {
    int next = 0;  /* the first image that has not ended */
    int saved = 0; /* by how much the images before it leave M-RoPE positions behind token positions */
    for (int row = 0; row < rows; row++, position++, mrope_positions += ROPE_AXES) {
        for (; next < list->count && image_mark_end(&list->marks[next]) <= position; next++) {
            const image_mark *past = &list->marks[next];
            if (!list->feeds[next].flat)
                saved += past->height * past->width - MAX(past->height, past->width);
        }
        input_embeds[row] = NULL;
        mrope_positions[0] = mrope_positions[1] = mrope_positions[2] = position - saved;
        if (next == list->count || position < list->marks[next].start)
            continue;
        const image_mark *mark = &list->marks[next];
        int index = position - mark->start;
        tokens[row] = list->feeds[next].placeholder;
        input_embeds[row] = list->feeds[next].rows + (size_t)index * (size_t)list->input_embeds_width;
        if (list->feeds[next].flat)
            continue;
        mrope_positions[0] = mark->start - saved;
        mrope_positions[1] = mrope_positions[0] + index / mark->width;
        mrope_positions[2] = mrope_positions[0] + index % mark->width;
    }
}
