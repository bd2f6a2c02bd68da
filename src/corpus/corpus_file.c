#include "corpus/corpus_file.h"

#include <string.h>
#include <strings.h>
#include <zlib.h>

#include "base/file.h"
#include "base/report.h"
#include "base/util.h"

#define EXPORT_REMEDY "export it as JSON Lines, as with `datasets`' to_json()"
#define UNPACK_REMEDY "unpack it, or pack it with gzip"

enum {
    CORPUS_LIMIT = 1 << 30,       /* bytes, both packed and unpacked */
    GZIP_WINDOW = 16 + MAX_WBITS, /* zlib's code for a gzip header */
};

static bool starts_with(const buffer *bytes, const char *magic) {
    return bytes->size >= strlen(magic) && memcmp(bytes->data, magic, strlen(magic)) == 0;
}

static bool refuse_other_formats(const buffer *bytes, const char *label, error *err) {
    static const struct {
        const char *magic, *name, *remedy;
    } formats[] = {
        {"PAR1", "a Parquet file", EXPORT_REMEDY},
        {"ARROW1", "an Arrow file", EXPORT_REMEDY},
        {"\xff\xff\xff\xff", "an Arrow file", EXPORT_REMEDY},
        {"\x28\xb5\x2f\xfd", "packed with zstd", UNPACK_REMEDY},
        {"\xfd\x37zXZ", "packed with xz", UNPACK_REMEDY},
        {"BZh91AY&SY", "packed with bzip2", UNPACK_REMEDY},
        {"PK\x03\x04", "a zip archive", UNPACK_REMEDY},
    };
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        if (starts_with(bytes, formats[i].magic))
            return fail(err, "%s: is %s, which ingot does not read; %s", label, formats[i].name,
                        formats[i].remedy);
    return true;
}

/* A file may be several gzip streams end to end. */
static bool inflate_all(z_stream *z, buffer *out, const char *label, error *err) {
    for (int status = Z_OK; status != Z_STREAM_END || z->avail_in;) {
        unsigned char chunk[1 << 16];
        if (status == Z_STREAM_END)
            inflateReset(z);
        z->next_out = chunk;
        z->avail_out = sizeof chunk;
        status = inflate(z, Z_NO_FLUSH);
        if (status != Z_OK && status != Z_STREAM_END)
            return fail(err, "%s: the gzip data is damaged or cut short; download or pack it again", label);
        buffer_append(out, chunk, sizeof chunk - z->avail_out);
        if (out->size > CORPUS_LIMIT)
            return fail(err, "%s: unpacks to more than the limit of %d bytes", label, CORPUS_LIMIT);
        if (!buffer_ok(out, err) || !report_continue(err))
            return false;
    }
    return true;
}

static bool gunzip(buffer *bytes, const char *label, error *err) {
    z_stream z = {.next_in = (unsigned char *)bytes->data, .avail_in = (unsigned)bytes->size};
    if (inflateInit2(&z, GZIP_WINDOW) != Z_OK)
        return fail_memory(err);
    buffer unpacked = {0};
    bool ok = inflate_all(&z, &unpacked, label, err);
    inflateEnd(&z);
    buffer_free(bytes);
    *bytes = unpacked;
    return ok;
}

bool corpus_file_read(buffer *out, const char *path, error *err) {
    const char *label = file_label(path);
    buffer bytes = {0};
    bool ok = file_read(&bytes, path, CORPUS_LIMIT, err) &&
              (!starts_with(&bytes, "\x1f\x8b") || gunzip(&bytes, label, err)) &&
              refuse_other_formats(&bytes, label, err) && file_decode_text(out, &bytes, label, err);
    buffer_free(&bytes);
    return ok;
}

bool corpus_file_has_ending(const char *path, const char *ending) {
    size_t length = strlen(path) - (file_has_ending(path, ".gz") ? strlen(".gz") : 0), size = strlen(ending);
    return length >= size && strncasecmp(path + length - size, ending, size) == 0;
}
