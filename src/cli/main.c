#include <signal.h>
#include <string.h>

#include "base/cpu.h"
#include "base/report.h"
#include "base/spelling.h"
#include "base/util.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/manual.h"

#define COMMAND(name) extern const command name##_command;
#include "commands.inc"
#undef COMMAND

const command *const all_commands[] = {
#define COMMAND(name) &name##_command,
#include "commands.inc"
#undef COMMAND
    NULL,
};

static void print_overview(FILE *out) {
    fputs("usage: ingot COMMAND [arguments]\n\n"
          "Converts Hugging Face models to GGUF, measures them and serves them.\n\ncommands:\n",
          out);
    for (const command *const *cmd = all_commands; *cmd; cmd++)
        fprintf(out, "  %-13s%.*s\n", (*cmd)->name, (int)strcspn((*cmd)->summary, "\n"), (*cmd)->summary);
    fputs(
        "\nMODEL is a GGUF file, a Hugging Face folder, org/repo[:quant] or hf://org/repo@revision[/path].\n"
        "`ingot COMMAND --help` lists a command's options, and `ingot --man` prints the man page.\n",
        out);
}

/* What other programs call the same thing. */
static const char *usual_name(const char *typed) {
    static const char *const names[][2] = {
        {"chat", "run"},        {"generate", "run"},    {"quantize", "convert"},
        {"download", "pull"},   {"list", "cache list"}, {"ls", "cache list"},
        {"rm", "cache remove"}, {"show", "info"},       {"perplexity", "eval"},
    };
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (strcmp(typed, names[i][0]) == 0)
            return names[i][1];
    return NULL;
}

static int dispatch(int argc, char **argv, error *err) {
    if (argc < 2) {
        print_overview(stderr);
        return EXIT_USAGE;
    }
    bool help = !strcmp(argv[1], "help") || !strcmp(argv[1], "--help") || !strcmp(argv[1], "-h");
    if (help && argc == 2) {
        print_overview(stdout);
        return EXIT_DONE;
    }
    if (!strcmp(argv[1], "--version")) {
        puts("ingot " INGOT_VERSION);
        return EXIT_DONE;
    }
    if (!strcmp(argv[1], "--man")) {
        manual_print();
        return EXIT_DONE;
    }
    static const char *const others[] = {"help", "--help", "--version"};
    suggestion state = {.typed = argv[help ? 2 : 1]};
    for (size_t i = 0; !help && i < COUNT_OF(others); i++)
        suggestion_offer(&state, others[i]);
    for (const command *const *cmd = all_commands; *cmd; cmd++) {
        if (strcmp((*cmd)->name, state.typed) != 0) {
            suggestion_offer(&state, (*cmd)->name);
        } else if (help) {
            command_print_help(*cmd, stdout);
            return EXIT_DONE;
        } else {
            return isa_check_environment(err) ? command_run(*cmd, argc - 2, argv + 2, err) : EXIT_FAILED;
        }
    }
    if (usual_name(state.typed))
        state.best = usual_name(state.typed);
    if (state.best)
        fail(err, "unknown command '%s'; did you mean %s?", state.typed, state.best);
    else
        fail(err, "unknown command '%s'; see `ingot --help`", state.typed);
    return EXIT_USAGE;
}

int main(int argc, char **argv) {
    console_start();
    signal(SIGXFSZ, SIG_IGN); /* a file-size limit becomes a write error that we can report */
    error err = {0};
    int status = dispatch(argc, argv, &err);
    if ((fflush(stdout) != 0 || ferror(stdout)) && status == EXIT_DONE) {
        fail_errno(&err, "cannot write to standard output");
        status = EXIT_FAILED;
    }
    if (status == EXIT_DONE || !err.message[0])
        return status;
    log_line(LOG_NOTE, "ingot: %s", err.message);
    return err.kind == ERROR_USAGE ? EXIT_USAGE : status;
}
