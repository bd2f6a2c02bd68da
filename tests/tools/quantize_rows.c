/* quantize_rows encode|encode-weighted|decode TYPE ROWS COLUMNS < INPUT > OUTPUT
 * Rows are raw f32 or raw blocks. For encode-weighted, a row of importance follows the values.
 * quantize_rows types
 * Prints each type's number, name, values and bytes a block, and whether it decodes and encodes. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "quant/quant.h"

static void list_types(void) {
    for (int type = 0; type < TYPE_LIMIT; type++) {
        const type_layout *layout = type_layout_of(type);
        if (layout)
            printf("%d %s %d %d %d %d\n", type, layout->name, layout->block_values, layout->block_bytes,
                   quant_can_decode(type), quant_can_encode(type));
    }
}

static bool convert(const char *mode, tensor_type type, size_t rows, size_t columns) {
    bool weighted = strcmp(mode, "encode-weighted") == 0;
    size_t count = (rows + weighted) * columns, size = rows * type_row_bytes(type, columns);
    float *values = malloc(count * sizeof *values);
    void *blocks = malloc(size);
    bool ok = values && blocks;
    if (ok && strcmp(mode, "decode") == 0) {
        ok = fread(blocks, 1, size, stdin) == size;
        quant_decode(type, blocks, values, count);
        ok = ok && fwrite(values, sizeof *values, count, stdout) == count;
    } else if (ok) {
        ok = fread(values, sizeof *values, count, stdin) == count;
        quant_encode(type, values, blocks, rows, columns, weighted ? values + rows * columns : NULL);
        ok = ok && fwrite(blocks, 1, size, stdout) == size;
    }
    free(values);
    free(blocks);
    return ok;
}

int main(int argc, char **argv) {
    if (argc == 2 && strcmp(argv[1], "types") == 0) {
        list_types();
        return 0;
    }
    tensor_type type;
    if (argc != 5 || !type_from_name(argv[2], &type))
        return 2;
    return convert(argv[1], type, strtoul(argv[3], NULL, 10), strtoul(argv[4], NULL, 10)) ? 0 : 1;
}
