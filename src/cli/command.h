/* A command is a table of options and a function. The table also gives --help, the man page and completions.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include "base/arena.h"
#include "base/choice.h"

enum {
    EXIT_DONE = 0,
    EXIT_FAILED = 1, /* also "differs" */
    EXIT_USAGE = 2,
};

typedef struct word_list {
    const char **items;
    size_t count;
} word_list;

/* What the field at an option's offset is. */
typedef enum option_kind {
    OPTION_FLAG,   /* bool */
    OPTION_TEXT,   /* const char * */
    OPTION_LIST,   /* word_list: the option may be repeated */
    OPTION_INT,    /* int, from min to max */
    OPTION_AMOUNT, /* int, but 0 and -1 are swapped, so that a zeroed field means "automatic" */
    OPTION_LONG,   /* int64_t, from min to max */
    OPTION_REAL,   /* double, from min to max */
    OPTION_SIZE,   /* uint64_t: bytes, as parse_size() reads them */
    OPTION_CHOICE, /* int: the index of the word in `value`, which is "a|b|c" */
    OPTION_GROUP,  /* a struct that the table `group` describes, for options that commands share */
} option_kind;

/* A table ends with a zeroed row. */
typedef struct option {
    const char *names; /* "-t --threads": ours first, then llama.cpp's spellings */
    const char *value; /* the placeholder in --help; NULL for a flag */
    const char *help;
    option_kind kind;
    size_t offset;
    double min, max;
    const struct option *group;
} option;

typedef struct command {
    const char *name;
    const char *operands; /* "MODEL", "A B"; "a|b" in lower case is a choice of words */
    const char *summary;
    const char *example;
    size_t min_operands, max_operands;
    const option *options;
    const void *defaults; /* the command's arguments struct, which is copied and then filled */
    size_t size;
    size_t
        words_offset; /* 0, or that of a word_list in the struct, which gets the words as they were typed */
    /* Returns the exit status. If that is not 0 and *err holds a message, main() prints it, and turns an
     * ERROR_USAGE into status 2. */
    int (*run)(void *arguments, word_list operands, error *err);
} command;

/* Parses the words after the command's name and runs it. Where the first operand is MODEL, llama.cpp's
 * `-m MODEL` and `-hf MODEL` give it too. */
int command_run(const command *cmd, int argc, char **argv, error *err);
/* Only parses: fills *arguments from the defaults and these words. Lists live in `mem`. */
bool command_parse(const command *cmd, void *arguments, word_list words, word_list *operands, arena *mem,
                   error *err);
void command_print_help(const command *cmd, FILE *out);

/* Every command, in the order of their names, and then NULL. */
extern const command *const all_commands[];

/* Visits a command's options, groups unfolded; NULL stands for those that every command has. */
typedef void option_visitor(const option *row, void *context);
void command_each_option(const command *cmd, option_visitor *visit, void *context);
