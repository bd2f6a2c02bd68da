#include "cli/manual.h"

#include "base/util.h"
#include "cli/command.h"

static const char *const environment[][2] = {
    {"INGOT_CACHE", "converted models (default: ~/.cache/ingot)"},
    {"INGOT_API_KEY", "the key that `ingot serve` requires"},
    {"INGOT_ISA", "the CPU kernels to use instead of the best ones"},
    {"INGOT_VULKAN_DEVICE", "the Vulkan device to use, by its number in `ingot doctor`"},
    {"HF_HUB_CACHE", "downloads (default: ~/.cache/huggingface/hub)"},
    {"HF_TOKEN", "the token for private and gated repositories"},
    {"HF_ENDPOINT", "a mirror of the Hugging Face Hub"},
    {"HF_HUB_OFFLINE", "1 uses only what is in the cache"},
};

/* Without these escapes roff prints typographic hyphens and quotes, which can't be pasted into a shell. */
static void put_char(char c) {
    static const char *const escapes[128] = {
        ['-'] = "\\-",   ['\\'] = "\\e",  ['\''] = "\\(aq", ['"'] = "\\(dq",
        ['`'] = "\\(ga", ['~'] = "\\(ti", ['^'] = "\\(ha",  ['\n'] = "\n.br\n\\&",
    };
    unsigned char code = (unsigned char)c;
    if (code < COUNT_OF(escapes) && escapes[code])
        fputs(escapes[code], stdout);
    else
        putchar(c);
}

static void put_text(const char *before, const char *text, const char *after) {
    fputs(before, stdout);
    for (; *text; text++)
        put_char(*text);
    fputs(after, stdout);
}

static void put_option(const option *row, void *context) {
    (void)context;
    fputs(".TP\n\\fB", stdout);
    for (const char *at = row->names; *at; at++) {
        if (*at == ' ')
            fputs("\\fR, \\fB", stdout);
        else
            put_char(*at);
    }
    if (row->value)
        put_text("\\fR \\fI", row->value, "");
    put_text("\\fR\n\\&", row->help, "\n");
}

static void put_command(const command *cmd) {
    printf(".SS ingot %s", cmd->name);
    put_text(*cmd->operands ? " " : "", cmd->operands, "\n");
    put_text("\\&", cmd->summary, "\n");
    put_text(".PP\n.RS\n.nf\n\\&", cmd->example, "\n.fi\n.RE\n");
    command_each_option(cmd, put_option, NULL);
}

void manual_print(void) {
    puts(".TH INGOT 1 \"\" \"ingot " INGOT_VERSION "\"\n"
         ".nh\n.ad l\n"
         ".SH NAME\n"
         "ingot \\- convert Hugging Face models to GGUF, measure them and serve them\n"
         ".SH SYNOPSIS\n"
         "\\fBingot\\fR \\fICOMMAND\\fR [\\fIarguments\\fR]\n.br\n"
         "\\fBingot\\fR \\fB\\-\\-help\\fR | \\fB\\-\\-version\\fR | \\fB\\-\\-man\\fR\n"
         ".SH DESCRIPTION\n"
         "\\fIMODEL\\fR is a GGUF file, a Hugging Face folder, org/repo[:quant] or\n"
         "hf://org/repo@revision[/path].\n"
         "What is missing is downloaded, and what is not yet a GGUF is converted once.\n"
         "Results go to standard output, and logs and progress to standard error.\n"
         ".SH OPTIONS\n"
         "Every command takes these.");
    command_each_option(NULL, put_option, NULL);
    puts(".SH COMMANDS");
    for (const command *const *cmd = all_commands; *cmd; cmd++)
        put_command(*cmd);
    puts(".SH ENVIRONMENT");
    for (size_t i = 0; i < COUNT_OF(environment); i++)
        put_option(&(option){.names = environment[i][0], .help = environment[i][1]}, NULL);
    puts(".SH EXIT STATUS\n"
         "0 when done, 1 when it failed or the inputs differ, and 2 for wrong usage.\n"
         ".SH SEE ALSO\n"
         "The full manual is in share/doc/ingot, under the prefix that ingot is installed in.");
}
