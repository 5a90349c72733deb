/* File transfers. The host names each one, and closes it when it has seen the last reply. */
#pragma once
#include "wire.h"

/* A write fills a file of this name, which ends in DRAFT_REPLACES if its target exists. */
#define DRAFT_PREFIX ".sandboxd-"
#define DRAFT_REPLACES '+'

void handle_file_write(struct request *r);
void handle_file_open(struct request *r);
void handle_file_read(struct request *r);
void handle_file_close(struct request *r);
void files_close_all(void);
