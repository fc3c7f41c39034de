/* wick convert, which has options of its own. */
#pragma once

/* Takes the words after the command, and returns the exit code. A failure ends the program with its message. */
int command_convert(int argc, char **argv);
