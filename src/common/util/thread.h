/* A thread of ours inside someone else's process. */
#pragma once

/*
 * Starts a detached thread that takes no signal meant for the program. SIGSEGV and SIGBUS stay
 * open, since a fault in the device's copies must reach its handler. Returns 0 or a negative errno.
 */
int util_start_thread(void *(*run)(void *argument), void *argument);
