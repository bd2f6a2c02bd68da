/* file.h, atomic_file.h and sha256.h. */
#include "support.h"

#include <dirent.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/atomic_file.h"
#include "base/file.h"
#include "base/file_watch.h"
#include "base/pool.h"
#include "base/sha256.h"

#define FILE_OF(literal) scratch_file("text", literal, sizeof(literal) - 1)

static void assert_text(const char *path, const char *expected) {
    buffer text = {0};
    error err;
    assert_ok(file_read_text(&text, path, 100, &err), &err);
    assert_string_equal(buffer_text(&text), expected);
    buffer_free(&text);
}

static int count_entries(const char *folder) {
    DIR *listing = opendir(folder);
    require(listing);
    int count = -2;
    while (readdir(listing))
        count++;
    closedir(listing);
    return count;
}

static void text_is_read_however_an_editor_saved_it(void **state) {
    (void)state;
    const char *expected = "x\n\U0001F600";
    assert_text(FILE_OF("x\n\xf0\x9f\x98\x80"), expected);
    assert_text(FILE_OF("\xef\xbb\xbfx\r\n\xf0\x9f\x98\x80"), expected);
    assert_text(FILE_OF("\xff\xfex\0\r\0\n\0\x3d\xd8\0\xde"), expected);
    assert_text(FILE_OF("\xfe\xff\0x\0\n\xd8\x3d\xde\0"), expected);
    assert_text(FILE_OF("\xff\xfe\0\0x\0\0\0\n\0\0\0\0\xf6\x01\0"), expected);
    assert_text(FILE_OF("\xfe\xff\x6a\x21\x57\x8b"), "\u6a21\u578b");
    assert_text(FILE_OF("x\ry\r"), "x\ry\r");
    assert_text(FILE_OF(""), "");
    assert_text(FILE_OF("\xff\xfe"), "");
}

static void bad_text_files_are_named_for_what_they_are(void **state) {
    (void)state;
    buffer text = {0};
    error err;
    assert_fails(file_read_text(&text, FILE_OF("x\r\ny\n\xe9t\xe9"), 100, &err), &err,
                 "line 3 is not valid UTF-8");
    assert_fails(file_read_text(&text, FILE_OF("version https://git-lfs.github.com/spec/v1"), 100, &err),
                 &err, "git lfs pull");
    assert_fails(file_read_text(&text, FILE_OF("x\0\n\0"), 100, &err), &err, "UTF-16 without a BOM");
    assert_fails(file_read_text(&text, FILE_OF("\0x\0\n"), 100, &err), &err, "UTF-16 without a BOM");
    assert_fails(file_read_text(&text, FILE_OF("\xff\xfe\x3d\xd8"), 100, &err), &err,
                 "byte 3 is not valid UTF-16LE");
    assert_fails(file_read_text(&text, FILE_OF("12345"), 4, &err), &err, "larger than the limit");
    assert_fails(file_read_text(&text, scratch_path("."), 4, &err), &err, "cannot read");
    assert_fails(file_read_text(&text, scratch_path("missing"), 4, &err), &err, "missing: cannot open");
    assert_int_equal(err.kind, ERROR_NOT_FOUND);
    assert_int_equal(text.size, 0);
}

enum {
    PAGES = 16,
    PAGE = 1 << 16,
};

typedef struct page_reader {
    const mapped_file *file;
    uint8_t seen[PAGES];
} page_reader;

/* The calling thread is slow, so that the fault falls on one of the pool's own. */
static void read_page(void *context, size_t page, int worker) {
    page_reader *reader = context;
    usleep(worker ? 0 : 50000);
    reader->seen[page] = reader->file->data[page * PAGE];
}

static void reading_past_a_truncation_is_an_error_and_no_crash(void **state) {
    (void)state;
    static char ones[PAGES * PAGE];
    const char *path = scratch_file("watched", memset(ones, 1, sizeof ones), sizeof ones);
    mapped_file file;
    error err;
    pool *workers = pool_create(3, &err);
    assert_ok(workers && file_map(&file, path, &err) && file_watch_start(&file, &err), &err);
    assert_ok(file_check_unchanged(&file, &err), &err);
    assert_int_equal(truncate(path, 0), 0);
    page_reader reader = {.file = &file};
    pool_run(workers, PAGES, read_page, &reader);
    assert_memory_equal(reader.seen, (uint8_t[PAGES]){0}, PAGES);
    scratch_file("watched", ones, sizeof ones);
    assert_fails(file_check_unchanged(&file, &err), &err, "overwritten");
    assert_fails(file_read_at(&file, 0, ones, 1, &err), &err, "overwritten");
    file_unmap(&file);
    pool_destroy(workers);
}

static void a_file_appears_whole_or_not_at_all(void **state) {
    (void)state;
    const char *folder = scratch_path("a/b"), *path = scratch_path("a/b/file");
    atomic_file file;
    error err;
    assert_ok(file_make_folders(folder, 0777, &err), &err);
    assert_ok(atomic_file_create(&file, path, 6, 0600, &err), &err);
    assert_ok(atomic_file_write_at(&file, 4, "ef", 2, &err), &err);
    assert_ok(atomic_file_write(&file, "ab", 2, &err) && atomic_file_write(&file, "cd", 2, &err), &err);
    assert_false(file_exists(path));
    assert_ok(atomic_file_commit(&file, false, &err), &err);
    struct stat status;
    require(stat(path, &status) == 0 && (status.st_mode & 0777) == 0600);

    assert_ok(atomic_file_create(&file, path, 0, 0666, &err) && atomic_file_write(&file, "x", 1, &err), &err);
    atomic_file_discard(&file);
    assert_ok(atomic_file_create(&file, path, 0, 0666, &err), &err);
    assert_fails(atomic_file_commit(&file, false, &err), &err, "already exists");
    assert_fails(atomic_file_create(&file, path, 1ull << 60, 0666, &err), &err, "free some space");
    assert_text(path, "abcdef");

    assert_ok(atomic_file_save(path, "new", 3, 0666, &err), &err);
    assert_text(path, "new");
    assert_int_equal(count_entries(folder), 1);
    assert_fails(atomic_file_save(folder, "", 0, 0666, &err), &err, "not a regular file");
    assert_fails(atomic_file_save(scratch_path("none/file"), "", 0, 0666, &err), &err, "cannot create");
    assert_fails(file_make_folders(scratch_path("a/b/file/c"), 0777, &err), &err, "cannot make the folder");
}

static void hashes_match_the_published_vectors(void **state) {
    (void)state;
    digest hash;
    char hex[DIGEST_HEX_SIZE];
    error err;
    assert_ok(sha256_file(FILE_OF(""), &hash, &err), &err);
    assert_string_equal(digest_hex(&hash, hex),
                        "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
    assert_ok(sha256_bytes("abc", 3, &hash, &err), &err);
    assert_string_equal(digest_hex(&hash, hex),
                        "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
    static char million[1000000];
    memset(million, 'a', sizeof million);
    assert_ok(sha256_file(scratch_file("million", million, sizeof million), &hash, &err), &err);
    assert_string_equal(digest_hex(&hash, hex),
                        "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0");
    assert_fails(sha256_file(scratch_path("."), &hash, &err), &err, "not a regular file");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(text_is_read_however_an_editor_saved_it),
        cmocka_unit_test(bad_text_files_are_named_for_what_they_are),
        cmocka_unit_test(reading_past_a_truncation_is_an_error_and_no_crash),
        cmocka_unit_test(a_file_appears_whole_or_not_at_all),
        cmocka_unit_test(hashes_match_the_published_vectors),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
