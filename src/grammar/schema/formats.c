#include "grammar/schema/formats.h"

#include <string.h>

#include "base/util.h"

/* RFC 3339, without year 0 and leap seconds, which most readers refuse. */
#define FOURS "(0[48]|[2468][048]|[13579][26])"
#define MONTH_DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE                                                                                                 \
    "(([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])-" MONTH_DAY "|(\\d\\d" FOURS "|" FOURS "00)-02-29)"
#define HOUR_MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME HOUR_MINUTE ":[0-5]\\d(\\.\\d{1,12})?([Zz]|[+-]" HOUR_MINUTE ")"
#define CLOCK_SPAN "T(\\d+H(\\d+M(\\d+S)?)?|\\d+M(\\d+S)?|\\d+S)"
#define DURATION "P((\\d+Y(\\d+M(\\d+D)?)?|\\d+M(\\d+D)?|\\d+D)(" CLOCK_SPAN ")?|" CLOCK_SPAN "|\\d+W)"

#define HEX "[\\da-fA-F]"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define GROUP HEX "{1,4}"
#define LAST_32 "(" GROUP ":" GROUP "|" IPV4 ")"
#define UP_TO(n) "((" GROUP ":){0," #n "}" GROUP ")?::"
#define GROUPS(n) "(" GROUP ":){" #n "}"
// clang-format off
#define IPV6 "((" GROUPS(6) "|::" GROUPS(5) "|" UP_TO(0) GROUPS(4) "|" UP_TO(1) GROUPS(3) "|" UP_TO(2) GROUPS(2) \
             "|" UP_TO(3) GROUPS(1) "|" UP_TO(4) ")" LAST_32 "|" UP_TO(5) GROUP "|" UP_TO(6) ")"

#define LABEL "[a-zA-Z\\d]([a-zA-Z\\d-]{0,61}[a-zA-Z\\d])?"
#define HOSTNAME LABEL "(\\." LABEL ")*"
#define ATOM "[\\w!#$%&'*+/=?^`{|}~-]+"
#define EMAIL ATOM "(\\." ATOM ")*@" HOSTNAME

/* RFC 3986; RFC 3987 adds the characters `more`. */
#define URI_CHAR(more) "([\\w.~!$&'()*+,;=" more "-]|%" HEX HEX ")"
#define AUTHORITY(more) "//(" URI_CHAR(":" more) "*@)?(\\[" IPV6 "]|" URI_CHAR(more) "*)(:\\d*)?"
#define SEGMENTS(more) "(/" URI_CHAR(":@/" more) "*)?"
#define ENDING(more) "(\\?" URI_CHAR(":@/?" more) "*)?(#" URI_CHAR(":@/?" more) "*)?"
#define PATH(more) "/?(" URI_CHAR(":@" more) "+" SEGMENTS(more) ")?"
#define SCHEME "[a-zA-Z][a-zA-Z\\d+.-]*:"
#define URI(more) SCHEME "(" AUTHORITY(more) SEGMENTS(more) "|" PATH(more) ")" ENDING(more)
#define URI_REFERENCE(more) "((" SCHEME ")?" AUTHORITY(more) SEGMENTS(more) "|(" SCHEME ")?/(" \
    URI_CHAR(":@" more) "+" SEGMENTS(more) ")?|(" SCHEME URI_CHAR(":@" more) "+|" URI_CHAR("@" more) "+)" \
    SEGMENTS(more) "|(" SCHEME ")?)" ENDING(more)
// clang-format on
#define INTERNATIONAL "\\u00a0-\\ud7ff\\uf900-\\ufdcf\\ufdf0-\\uffef"

#define VARIABLE "\\w+(\\.\\w+)*(:[1-9]\\d{0,3}|\\*)?"
#define URI_TEMPLATE "([!#$&(-;=?-\\[\\]_a-z~]|%" HEX HEX "|\\{[+#./;?&]?" VARIABLE "(," VARIABLE ")*\\})*"
#define POINTER "(/([^~/]|~[01])*)*"

static const string_format formats[] = {
    {"date", DATE, 0},
    {"time", TIME, 0},
    {"date-time", DATE "[Tt]" TIME, 0},
    {"duration", DURATION, 0},
    {"email", EMAIL, 254},
    {"idn-email", EMAIL, 254},
    {"hostname", HOSTNAME, 253},
    {"idn-hostname", NULL, 0},
    {"ipv4", IPV4, 0},
    {"ipv6", IPV6, 0},
    {"uuid", HEX "{8}(-" HEX "{4}){3}-" HEX "{12}", 0},
    {"uri", URI(""), 0},
    {"uri-reference", URI_REFERENCE(""), 0},
    {"iri", URI(INTERNATIONAL), 0},
    {"iri-reference", URI_REFERENCE(INTERNATIONAL), 0},
    {"uri-template", URI_TEMPLATE, 0},
    {"json-pointer", POINTER, 0},
    {"relative-json-pointer", "(0|[1-9]\\d*)(#|" POINTER ")", 0},
    {"regex", NULL, 0},
};

const string_format *format_find(const char *name) {
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        if (!strcmp(formats[i].name, name))
            return &formats[i];
    return NULL;
}
