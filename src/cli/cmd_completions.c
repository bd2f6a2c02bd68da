/* Completion scripts, made from the commands' tables. */
#include <ctype.h>
#include <string.h>

#include "cli/command.h"
#include "convert/mix.h"

#define SHELL_NAMES "bash|zsh|fish"

/* Prints up to the first of `ends`, with `as` in place of each `separator`. */
static void put_list(const char *list, const char *ends, char separator, const char *as) {
    for (const char *end = list + strcspn(list, ends); list < end; list++) {
        if (*list == separator)
            fputs(as, stdout);
        else
            putchar(*list);
    }
}

/* The first line of a text, inside single quotes, where `quote` stands for one of those. */
static void put_quoted(const char *text, const char *escaped, const char *quote) {
    for (; *text && *text != '\n'; text++) {
        if (*text == '\'')
            fputs(quote, stdout);
        else
            printf("%s%c", strchr(escaped, *text) ? "\\" : "", *text);
    }
}

static bool takes_quant(const option *row) {
    return strstr(row->names, "--quant") != NULL;
}

static bool takes_word(const option *row) {
    return row->kind == OPTION_CHOICE || takes_quant(row);
}

static bool may_take_path(const option *row) {
    return row->kind == OPTION_TEXT || row->kind == OPTION_LIST;
}

static void put_values(const option *row) {
    if (row->kind == OPTION_CHOICE)
        put_list(row->value, "", '|', " ");
    for (size_t i = 0; takes_quant(row) && mix_at(i); i++)
        printf("%s%s", i ? " " : "", mix_at(i)->name);
}

static bool starts_with_word(const command *cmd) {
    return islower((unsigned char)cmd->operands[0]);
}

static void put_operand_words(const command *cmd) {
    put_list(cmd->operands, " ", '|', " ");
}

static void put_command_names(void) {
    for (const command *const *cmd = all_commands; *cmd; cmd++)
        printf("%s%s", (*cmd)->name, cmd[1] ? " " : "");
}

static void each_option(const command *cmd, option_visitor *visit) {
    command_each_option(cmd, visit, (void *)cmd);
    command_each_option(NULL, visit, (void *)cmd);
}

static void bash_flag(const option *row, void *cmd) {
    (void)cmd;
    printf("%s ", row->names);
}

static void bash_value(const option *row, void *cmd) {
    (void)cmd;
    if (row->kind == OPTION_FLAG)
        return;
    fputs("        ", stdout);
    put_list(row->names, "", ' ', "|");
    fputs(") flags= words='", stdout);
    put_values(row);
    puts("' ;;");
}

/* Where there are no words to offer, `-o default` completes file names. */
static void print_bash(void) {
    fputs("_ingot() {\n"
          "    local word=$2 before=$3 flags= words=\n"
          "    [[ $before == = ]] && before=${COMP_WORDS[COMP_CWORD - 2]}\n"
          "    ((COMP_CWORD == 1)) && before=help\n"
          "    [[ $before == help ]] && flags='--help --version --man' words='help ",
          stdout);
    put_command_names();
    puts("'\n    ((COMP_CWORD > 1)) && case ${COMP_WORDS[1]} in");
    for (const command *const *cmd = all_commands; *cmd; cmd++) {
        printf("    %s)\n        flags='", (*cmd)->name);
        each_option(*cmd, bash_flag);
        puts("'\n        case $before in");
        if (starts_with_word(*cmd)) {
            printf("        %s) words='", (*cmd)->name);
            put_operand_words(*cmd);
            puts("' ;;");
        }
        each_option(*cmd, bash_value);
        puts("        esac ;;");
    }
    puts("    esac\n"
         "    [[ $word == -* ]] && words=$flags\n"
         "    COMPREPLY=($(compgen -W \"$words\" -- \"$word\"))\n"
         "}\n"
         "complete -o default -F _ingot ingot");
}

static void zsh_option(const option *row, void *cmd) {
    (void)cmd;
    for (const char *name = row->names; *name; name += strcspn(name, " "), name += *name == ' ') {
        printf(" \\\n            '%s%.*s%s[", row->kind == OPTION_LIST ? "*" : "", (int)strcspn(name, " "),
               name, row->kind != OPTION_FLAG && name[1] == '-' ? "=" : "");
        put_quoted(row->help, "[]\\", "'\\''");
        putchar(']');
        if (row->kind != OPTION_FLAG) {
            fputs(takes_word(row) ? ":value:(" : may_take_path(row) ? ":value:_files" : ":value: ", stdout);
            put_values(row);
        }
        fputs(takes_word(row) ? ")'" : "'", stdout);
    }
}

static void print_zsh(void) {
    puts("#compdef ingot\n_ingot() {\n    local -a known=(");
    for (const command *const *cmd = all_commands; *cmd; cmd++) {
        printf("        '%s:", (*cmd)->name);
        put_quoted((*cmd)->summary, "\\", "'\\''");
        puts("'");
    }
    puts("    )\n"
         "    if ((CURRENT == 2)) || [[ $words[2] == help ]]; then\n"
         "        _describe command known\n"
         "        return\n"
         "    fi\n"
         "    shift words\n"
         "    ((CURRENT--))\n"
         "    case $words[1] in");
    for (const command *const *cmd = all_commands; *cmd; cmd++) {
        printf("    %s)\n        _arguments '*:file:_files'", (*cmd)->name);
        if (starts_with_word(*cmd)) {
            fputs(" '1:word:(", stdout);
            put_operand_words(*cmd);
            fputs(")'", stdout);
        }
        each_option(*cmd, zsh_option);
        puts(" ;;");
    }
    puts("    esac\n}\n"
         "# zsh either calls this file from fpath, or sources it.\n"
         "if [[ $funcstack[1] == _ingot ]]; then _ingot \"$@\"; else compdef _ingot ingot; fi");
}

static void fish_option(const option *row, void *cmd) {
    printf("complete -c ingot -n '__ingot_command %s'", ((const command *)cmd)->name);
    for (const char *name = row->names; *name; name += strcspn(name, " "), name += *name == ' ') {
        int dashes = (int)strspn(name, "-"), size = (int)strcspn(name, " ") - dashes;
        printf(" -%c %.*s", dashes == 2 ? 'l' : 'o', size, name + dashes);
    }
    if (takes_word(row)) {
        fputs(" -x -a '", stdout);
        put_values(row);
        putchar('\'');
    } else if (row->kind != OPTION_FLAG) {
        fputs(may_take_path(row) ? " -r" : " -x", stdout);
    }
    fputs(" -d '", stdout);
    put_quoted(row->help, "\\", "\\'");
    puts("'");
}

static void print_fish(void) {
    puts("function __ingot_command\n"
         "    set -l words (commandline -opc)\n"
         "    contains -- \"$words[2]\" $argv\n"
         "end\n"
         "function __ingot_word_count\n"
         "    test (count (commandline -opc)) = $argv[1]\n"
         "end");
    for (const command *const *cmd = all_commands; *cmd; cmd++) {
        printf("complete -c ingot -n '__ingot_command \"\" help' -f -a %s -d '", (*cmd)->name);
        put_quoted((*cmd)->summary, "\\", "\\'");
        puts("'");
        if (starts_with_word(*cmd)) {
            printf("complete -c ingot -n '__ingot_command %s; and __ingot_word_count 2' -f -a '",
                   (*cmd)->name);
            put_operand_words(*cmd);
            puts("'");
        }
        each_option(*cmd, fish_option);
    }
}

static int run_completions(void *arguments, word_list operands, error *err) {
    (void)arguments;
    static void (*const printers[])(void) = {print_bash, print_zsh, print_fish};
    int shell = choice_find(SHELL_NAMES, operands.items[0], err);
    if (shell < 0)
        return EXIT_USAGE;
    printers[shell]();
    return EXIT_DONE;
}

const command completions_command = {
    .name = "completions",
    .operands = SHELL_NAMES,
    .summary = "Print a shell's completion script",
    .example = "source <(ingot completions bash)",
    .min_operands = 1,
    .max_operands = 1,
    .defaults = "",
    .run = run_completions,
};
