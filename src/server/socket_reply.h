/* A connection's final reply, written straight to its socket where libmicrohttpd can't answer: in the
 * middle of a request, or without memory. */
#pragma once

#include "server/problem.h"

/* Never blocks. `write` may be NULL for problem_write(). Without memory, this sends that 503 instead. */
void socket_reply_send(int fd, const problem *why, problem_writer *write);
/* A 503 that needs no memory. False if the socket takes nothing any more. */
bool socket_reply_send_out_of_memory(int fd);
/* Reads and drops what the client still sends, until it closes, is silent for `silence` seconds or has had
 * `seconds` in all. Closing a socket with unread bytes resets it, and the client would never see the answer.
 */
void socket_reply_linger(int fd, double silence, double seconds);
