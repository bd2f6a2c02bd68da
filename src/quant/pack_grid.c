/* Packing the types that store points of a codebook: the reverse of decode_grid.c. */
#include "quant/pack.h"

#include "quant/planes.h"

enum {
    OCTETS = SUPER_BLOCK / OCTET
};

static unsigned index_at(const block_fields *fields, int octet, int cell) {
    const uint8_t *bytes = fields->codes + OCTET * octet + OCTET_INDEXES + 2 * cell;
    return bytes[0] | bytes[1] << 8;
}

static unsigned signs_at(const block_fields *fields, int octet) {
    return fields->codes[OCTET * octet + OCTET_SIGNS];
}

/* The word that a group of iq2_xxs or iq3_xxs has. */
static uint32_t signs_and_scale(const block_fields *fields, int group) {
    uint32_t word = (uint32_t)fields->scales[group] << 28;
    for (int i = 0; i < 4; i++)
        word |= (signs_at(fields, 4 * group + i) & 127) << 7 * i;
    return word;
}

void pack_iq1_s(const block_fields *restrict fields, void *restrict block) {
    block_iq1_s *b = block;
    b->d = fields->d;
    for (int g = 0; g < 8; g++)
        b->qh[g] = fields->scales[g] << 12 | signs_at(fields, 4 * g) << 15;
    for (int o = 0; o < OCTETS; o++) {
        b->qs[o] = (uint8_t)index_at(fields, o, 0);
        b->qh[o / 4] |= index_at(fields, o, 0) >> 8 << o % 4 * 3;
    }
}

void pack_iq1_m(const block_fields *restrict fields, void *restrict block) {
    block_iq1_m *b = block;
    uint8_t high[OCTETS];
    for (int o = 0; o < OCTETS; o++) {
        b->qs[o] = (uint8_t)index_at(fields, o, 0);
        high[o] = index_at(fields, o, 0) >> 8 | signs_at(fields, o) << 3;
    }
    plane_write(high, b->qh, sizeof b->qh, 1, 4, 0);
    for (int i = 0; i < 4; i++)
        b->scales[i] = (fields->d >> 4 * i & 15) << 12;
    for (int g = 0; g < 16; g++)
        b->scales[g / 4] |= fields->scales[g] << g % 4 * 3;
}

void pack_iq2_xxs(const block_fields *restrict fields, void *restrict block) {
    block_iq2_xxs *b = block;
    b->d = fields->d;
    for (int o = 0; o < OCTETS; o++)
        b->groups[o / 4].index[o % 4] = (uint8_t)index_at(fields, o, 0);
    for (int g = 0; g < 8; g++)
        b->groups[g].signs_and_scale = signs_and_scale(fields, g);
}

void pack_iq2_xs(const block_fields *restrict fields, void *restrict block) {
    block_iq2_xs *b = block;
    b->d = fields->d;
    for (int o = 0; o < OCTETS; o++)
        b->qs[o] = index_at(fields, o, 0) | (signs_at(fields, o) & 127) << 9;
    plane_write(fields->scales, b->scales, sizeof b->scales, 1, 4, 0);
}

void pack_iq2_s(const block_fields *restrict fields, void *restrict block) {
    block_iq2_s *b = block;
    uint8_t high[OCTETS];
    b->d = fields->d;
    for (int o = 0; o < OCTETS; o++) {
        b->qs[o] = (uint8_t)index_at(fields, o, 0);
        high[o] = index_at(fields, o, 0) >> 8;
        b->signs[o] = signs_at(fields, o);
    }
    plane_write(high, b->qh, sizeof b->qh, 1, 2, 0);
    plane_write(fields->scales, b->scales, sizeof b->scales, 1, 4, 0);
}

void pack_iq3_xxs(const block_fields *restrict fields, void *restrict block) {
    block_iq3_xxs *b = block;
    b->d = fields->d;
    for (int i = 0; i < 2 * OCTETS; i++)
        b->qs[i] = (uint8_t)index_at(fields, i / 2, i % 2);
    for (int g = 0; g < 8; g++)
        b->signs_and_scale[g] = signs_and_scale(fields, g);
}

void pack_iq3_s(const block_fields *restrict fields, void *restrict block) {
    block_iq3_s *b = block;
    uint8_t high[2 * OCTETS];
    b->d = fields->d;
    for (int i = 0; i < 2 * OCTETS; i++) {
        b->qs[i] = (uint8_t)index_at(fields, i / 2, i % 2);
        high[i] = index_at(fields, i / 2, i % 2) >> 8;
    }
    for (int o = 0; o < OCTETS; o++)
        b->signs[o] = signs_at(fields, o);
    plane_write(high, b->qh, sizeof b->qh, 1, 1, 0);
    plane_write(fields->scales, b->scales, sizeof b->scales, 1, 4, 0);
}
