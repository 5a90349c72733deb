/*
 * The tools for files. Each writes records to stdout, and the last one is END.
 * sandboxd/guestlink/records.py reads them.
 */
#pragma once
#include <stdbool.h>
#include <stdint.h>

enum record { END, ENTRY, CAUGHT_UP, CREATED, WRITTEN, REMOVED, RENAMED, ATTRIBUTES_CHANGED };

/* Without `look`, or if nothing is at `path`, the record has a mode of zero. Returns that mode. */
uint32_t put_record(enum record kind, const char *path, bool look);
/* Writes END with an errno or zero, and exits. */
_Noreturn void finish_records(int error);
/* Calls `visit` for each name in the folder, in order, with the name added to `path`. Returns an errno. */
int each_in_folder(char *path, int (*visit)(char *path, int depth), int depth);
/* Returns an errno. What does not exist is no error. */
int remove_tree(int parent, const char *name);

/* Returns if the arguments name none of these tools. */
void run_file_tool(int argc, char **argv);
_Noreturn void watch_folder(const char *path, bool recursive);
