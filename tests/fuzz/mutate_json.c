/* Changing bytes mostly breaks JSON's syntax, and never gets to what reads the values. */
#include "fuzz.h"

/* A member of an object, or else an item of an array. */
typedef struct place {
    json_t *holder, *value;
    const char *key;
    size_t index;
} place;

typedef struct picker {
    uint64_t *random, seen;
    place chosen;
} picker;

static void visit(picker *p, json_t *holder) {
    const char *key;
    json_t *value;
    size_t index;
    json_object_foreach (holder, key, value) {
        if (random_next(p->random) % ++p->seen == 0)
            p->chosen = (place){holder, value, key, 0};
        visit(p, value);
    }
    json_array_foreach (holder, index, value) {
        if (random_next(p->random) % ++p->seen == 0)
            p->chosen = (place){holder, value, NULL, index};
        visit(p, value);
    }
}

static place pick(json_t *root, uint64_t *random) {
    picker p = {.random = random};
    visit(&p, root);
    return p.chosen;
}

static json_t *odd_value(uint64_t *random) {
    static const char *const values[] = {"null",
                                         "true",
                                         "false",
                                         "[]",
                                         "{}",
                                         "[[]]",
                                         "[null]",
                                         "\"\"",
                                         "\"\\u0000\"",
                                         "\"é%s%n\"",
                                         "0",
                                         "1",
                                         "-1",
                                         "0.0",
                                         "0.5",
                                         "-0.5",
                                         "1e-40",
                                         "1e39",
                                         "1e308",
                                         "-1e308",
                                         "65536",
                                         "2147483647",
                                         "2147483648",
                                         "-2147483648",
                                         "4294967296",
                                         "9223372036854775807",
                                         "-9223372036854775808"};
    const char *text = values[random_next(random) % COUNT_OF(values)];
    return json_parse(text, strlen(text), "", NULL);
}

static json_t *nearby_value(const json_t *old, uint64_t *random) {
    uint64_t roll = random_next(random), choice = roll % 4;
    roll /= 4;
    if (json_is_string(old))
        return json_text(json_string_value(old), roll % (json_string_length(old) + 1));
    if (json_is_real(old))
        return json_real(json_real_value(old) / (choice ? (double)(roll % 9 + 1) : -1));
    uint64_t number = (uint64_t)json_integer_value(old);
    return json_integer((json_int_t)(choice == 0   ? number + roll % 5 - 2
                                     : choice == 1 ? roll % 2 ? number * 2 : number / 2
                                     : choice == 2 ? roll % 70
                                                   : ((uint64_t)1 << roll % 25) - roll / 25 % 2));
}

static void put(place at, json_t *value) {
    if (at.key)
        json_object_set_new(at.holder, at.key, value);
    else
        json_array_set_new(at.holder, at.index, value);
}

static void change(place at, place donor, uint64_t *random) {
    switch (random_next(random) % 8) {
    case 0:
        at.key ? json_object_del(at.holder, at.key) : json_array_remove(at.holder, at.index);
        break;
    case 1:
        put(at, json_deep_copy(donor.value));
        break;
    case 2:
    case 3:
        if (at.key && donor.key)
            json_object_set_new(at.holder, donor.key, json_deep_copy(donor.value));
        else
            json_array_insert_new(at.holder, at.index, json_deep_copy(donor.key ? at.value : donor.value));
        break;
    case 4:
    case 5:
        put(at, odd_value(random));
        break;
    default:
        put(at, nearby_value(at.value, random));
    }
}

size_t mutate_json(uint8_t *data, size_t size, size_t room, const uint8_t *other, size_t other_size,
                   uint64_t seed) {
    json_t *root = parse_structure(data, size), *source = parse_structure(other, other_size);
    place at = pick(root, &seed), donor = pick(source, &seed);
    buffer text = {0};
    if (at.holder) {
        change(at, donor.holder ? donor : at, &seed);
        json_write(&text, root, 0);
    }
    size = text.size <= room ? text.size : 0;
    if (size)
        memcpy(data, text.data, size);
    buffer_free(&text);
    json_decref(source);
    json_decref(root);
    return size;
}
