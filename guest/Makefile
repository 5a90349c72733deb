OUT ?= ../build
MUSL_CC ?= musl-gcc

FLAGS = -std=gnu11 -D_GNU_SOURCE -O2 -Wall -Wextra -Werror -static -s \
	-ffunction-sections -fdata-sections -Wl,--gc-sections -fno-asynchronous-unwind-tables

# Published by rename, because running sandboxes may have the old binary mapped.
$(OUT)/sandboxd-agent: $(wildcard *.c *.h) Makefile
	mkdir -p $(OUT)
	$(MUSL_CC) $(FLAGS) -o $@.$$$$ $(filter %.c,$^) && mv $@.$$$$ $@
