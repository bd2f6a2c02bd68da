/* The hub's answers while a repository is downloaded. A JSON array gives them in order, each with a status,
 * headers and a body. Other input is one answer's header lines, an empty line and its body. The linker puts
 * the functions here in the place of libcurl's transfer, so no socket is ever opened. */
#include "fuzz.h"

#define CURL_DISABLE_TYPECHECK
#include <curl/curl.h>
#include <stdarg.h>
#include <unistd.h>

#include "base/report.h"
#include "hub/hub.h"

enum {
    LARGEST_RESERVATION = 1 << 20,
};

typedef struct receiver {
    curl_write_callback take;
    void *context;
} receiver;

static receiver header_receiver, body_receiver;
static const json_t *answers, *answer;
static size_t answered;

CURLcode __wrap_curl_easy_setopt(CURL *curl, CURLoption option, ...) {
    (void)curl;
    va_list args;
    va_start(args, option);
    if (option == CURLOPT_HEADERFUNCTION || option == CURLOPT_WRITEFUNCTION)
        (option == CURLOPT_WRITEFUNCTION ? &body_receiver : &header_receiver)->take =
            va_arg(args, curl_write_callback);
    else if (option == CURLOPT_HEADERDATA || option == CURLOPT_WRITEDATA)
        (option == CURLOPT_WRITEDATA ? &body_receiver : &header_receiver)->context = va_arg(args, void *);
    va_end(args);
    return CURLE_OK;
}

CURLcode __wrap_curl_easy_getinfo(CURL *curl, CURLINFO info, ...) {
    (void)curl;
    const json_t *status = json_member(answer, "status"), *length = json_member(answer, "length");
    va_list args;
    va_start(args, info);
    if (info == CURLINFO_RESPONSE_CODE)
        *va_arg(args, long *) = status ? (long)((uint64_t)json_integer_value(status) % 1000) : 200;
    else if (info == CURLINFO_CONTENT_LENGTH_DOWNLOAD_T)
        *va_arg(args, curl_off_t *) = length ? json_integer_value(length) : -1;
    else if (info == CURLINFO_REDIRECT_URL)
        *va_arg(args, const char **) = json_member_string(answer, "location");
    va_end(args);
    return CURLE_OK;
}

static bool deliver(receiver to, const char *data, size_t size) {
    return !size || to.take(arena_copy(&input_memory, data, size), 1, size, to.context) == size;
}

CURLcode __wrap_curl_easy_perform(CURL *curl) {
    (void)curl;
    answer = json_array_get(answers, answered++);
    if (!answer)
        return CURLE_PEER_FAILED_VERIFICATION; /* which is not retried */
    const json_t *headers = json_member(answer, "headers"), *body = json_member(answer, "body");
    for (size_t i = 0; i < json_array_size(headers); i++)
        deliver(header_receiver, json_string_value(json_array_get(headers, i)),
                json_string_length(json_array_get(headers, i)));
    buffer text = {0};
    if (json_is_string(body))
        buffer_append(&text, json_string_value(body), json_string_length(body));
    else if (body)
        json_write(&text, body, 0);
    size_t half = text.size / 2;
    bool taken = deliver(body_receiver, buffer_text(&text), half) &&
                 deliver(body_receiver, buffer_text(&text) + half, text.size - half);
    buffer_free(&text);
    return !taken ? CURLE_WRITE_ERROR : json_member(answer, "breaks") ? CURLE_PARTIAL_FILE : CURLE_OK;
}

/* A pause before a retry interrupts the download instead. */
int __real_usleep(useconds_t time);

int __wrap_usleep(useconds_t time) {
    if (!answers)
        return __real_usleep(time);
    report_cancel(true);
    return 0;
}

/* A listing may announce files of any size. */
bool __real_system_reserve_file(int fd, uint64_t size);

bool __wrap_system_reserve_file(int fd, uint64_t size) {
    return __real_system_reserve_file(fd, answers ? MIN(size, LARGEST_RESERVATION) : size);
}

static json_t *answers_from_bytes(const char *data, size_t size) {
    json_t *headers = json_array();
    const char *end = data + size;
    for (const char *line_end; (line_end = memchr(data, '\n', (size_t)(end - data))) && line_end > data;
         data = line_end + 1)
        json_array_append_new(headers, json_stringn_nocheck(data, (size_t)(line_end - data)));
    return json_pack("[{so so}]", "headers", headers, "body",
                     json_stringn_nocheck(data, (size_t)(end - data)));
}

static void resolve(const char *cache) {
    model_source source;
    if (explained(hub_resolve(&source, "org/repo", HUB_WEIGHTS, &input_memory, &failure)))
        check(strncmp(source.path, cache, strlen(cache)) == 0 && !strstr(source.path, "/../") &&
              file_exists(source.path));
    report_cancel(false);
}

void fuzz_hub(const uint8_t *data, size_t size, json_t *json) {
    const char *cache = scratch_path("hub");
    setenv("HF_HUB_CACHE", cache, 1);
    setenv("HF_HOME", scratch_path("home"), 1);
    setenv("INGOT_CACHE", scratch_path("ingot"), 1);
    setenv("HF_ENDPOINT", "http://hub.invalid", 1);
    setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1", 1);
    setenv("HF_HUB_OFFLINE", "0", 1);
    json_t *script = json ? json_incref(json) : answers_from_bytes(size ? (const char *)data : "", size);
    answers = script;
    answered = 0;
    resolve(cache);
    resolve(cache); /* from what the first left in the cache, and any answers that remain */
    answers = answer = NULL;
    json_decref(script);
}
