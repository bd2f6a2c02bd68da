#include "support.h"

#include "base/util.h"
#include "server/guard.h"

static void hosts(void **state) {
    (void)state;
    static const char *const listed[] = {"proxy.test"};
    static const char *const good[] = {
        NULL,    "localhost",  "LocalHost:80", "app.localhost:1", "127.0.0.1:8080",
        "[::1]", "[::1]:8080", "proxy.test",   "PROXY.test:443"};
    static const char *const bad[] = {
        "",          "page.test",       "localhost.page.test", "notlocalhost",
        "[::1",      "[::1]page.test",  "127.0.0.1.page.test", "localhost:80@page.test",
        "proxy.tes", "proxy.test.test", "a.proxy.test",        "["};
    guard access = {.hosts = {listed, 1}};
    problem why;
    for (size_t i = 0; i < COUNT_OF(good); i++)
        assert_true(guard_check_host(&access, good[i], &why));
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        assert_false(guard_check_host(&access, bad[i], &why));
        assert_int_equal(why.status, 403);
    }
    char long_name[1000] = {0};
    for (size_t i = 0; i + 1 < sizeof long_name; i++) {
        long_name[i] = 'a';
        assert_false(guard_check_host(&access, long_name, &why));
    }
}

static void origins(void **state) {
    (void)state;
    static const char *const listed[] = {"https://app.test/", "*"};
    guard none = {0}, one = {.origins = {listed, 1}}, any = {.origins = {listed, 2}};
    problem why;
    assert_true(guard_check_origin(&none, NULL, &why));
    assert_false(guard_check_origin(&none, "https://app.test", &why));
    assert_true(guard_check_origin(&one, "https://app.test", &why));
    assert_false(guard_check_origin(&one, "http://app.test", &why));
    assert_false(guard_check_origin(&one, "https://app.test.page.test", &why));
    assert_false(guard_check_origin(&one, "", &why));
    assert_true(guard_check_origin(&any, "null", &why));
}

static void keys(void **state) {
    (void)state;
    static const char *const listed[] = {"first", "*"};
    guard open = {0}, locked = {.keys = {listed, 2}};
    problem why;
    assert_true(guard_check_key(&open, NULL, NULL, &why));
    assert_true(guard_check_key(&locked, "Bearer first", NULL, &why));
    assert_true(guard_check_key(&locked, "Bearer other", "first", &why));
    assert_false(guard_check_key(&locked, NULL, "Bearer first", &why));
    assert_true(guard_check_key(&locked, "bearer  *", NULL, &why));
    static const char *const bad[] = {
        NULL, "", "Bearer", "Bearer ", "first", "Bearer First", "Bearer first ", "Basic first"};
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        assert_false(guard_check_key(&locked, bad[i], NULL, &why));
        assert_int_equal(why.status, 401);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(hosts), cmocka_unit_test(origins),
                                       cmocka_unit_test(keys)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
