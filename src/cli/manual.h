/* The man page, made from the commands' tables. */
#pragma once

void manual_print(void);
