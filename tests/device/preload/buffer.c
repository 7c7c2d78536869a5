/* A library whose data a program registers. */
char buffer[4096];
