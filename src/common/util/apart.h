/* Work that needs limits or descriptors of its own, and must leave the program's as they are. */
#pragma once

/*
 * Runs `work` in a short-lived process that has our memory and a copy of our descriptors, while the
 * calling thread waits. The program notices no child, by SIGCHLD or by wait. Under Valgrind the
 * memory is a copy too. Returns what `work` returns, or a negative errno if there can be no
 * process. It leaves errno alone, and is no cancellation point.
 */
long util_run_apart(long (*work)(void *argument), void *argument);
