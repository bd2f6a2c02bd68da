#include "eval/contract/picture.h"

#include "base/util.h"

enum {
    TILE = 24, /* pixels of one colour, each way */
};

bool picture_add_context(const char *gguf_path, const char *mmproj_path, const regime_terms *terms,
                         int *context, error *err) {
    model *m = model_open(gguf_path, err);
    tower *vision =
        m ? tower_open(mmproj_path, &m->shape, &(vision_options){.max_tokens = VISION_MOST_TOKENS},
                       &(backend_options){.device = DEVICE_CPU}, err)
          : NULL;
    bool ok = vision != NULL;
    if (ok) {
        vision_layout layout = tower_lay_out(vision, terms->image_height, terms->image_width);
        *context = MIN(*context + tower_prompt_tokens(vision, layout), m->shape.context);
    }
    tower_close(vision);
    model_close(m);
    return ok;
}

static void paint(image *picture, uint64_t seed) {
    uint8_t *pixel = picture->pixels;
    for (uint64_t y = 0; y < (uint64_t)picture->height; y++) {
        for (uint64_t x = 0; x < (uint64_t)picture->width; x++) {
            uint64_t colour = mix64(mix64(seed + 1) + (y / TILE << 32) + x / TILE);
            for (int channel = 0; channel < 3; channel++)
                *pixel++ = (uint8_t)(colour >> 8 * channel);
        }
    }
}

bool picture_add(image_inputs *images, const session *run, const regime_terms *terms, uint64_t seed,
                 token_list *out, error *err) {
    image picture = {0};
    buffer png = {0};
    chat_prompt prompt = {0};
    bool ok = image_allocate(&picture, (uint32_t)terms->image_width, (uint32_t)terms->image_height, err);
    if (ok)
        paint(&picture, seed);
    ok = ok && image_encode_png(&png, &picture, err) &&
         image_inputs_add(images, run->vision_encoder, png.data, png.size, &prompt.text, err) &&
         image_inputs_encode(images, run->tok, &prompt, out, err);
    chat_prompt_free(&prompt);
    buffer_free(&png);
    image_free(&picture);
    return ok;
}
