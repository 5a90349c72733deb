OUT ?= ../build
MUSL_CC ?= musl-gcc

FLAGS = -std=gnu11 -D_GNU_SOURCE -O2 -Wall -Wextra -Werror -static -s \
	-ffunction-sections -fdata-sections -Wl,--gc-sections -fno-asynchronous-unwind-tables

# Published by rename, because running sandboxes may have the old binary mapped.
$(OUT)/sandboxd-agent: $(wildcard *.c *.h) Makefile
	mkdir -p $(OUT)
	$(MUSL_CC) $(FLAGS) -o $@.$$$$ $(filter %.c,$^) && mv $@.$$$$ $@

# The request handling under the sanitizers. Not PIE, since older ASan fails at random with wide ASLR.
FUZZED = $(filter-out main.c connection.c container.c microvm.c spawn.c spawner.c vfork.c,$(wildcard *.c))
$(OUT)/agent-fuzz: $(wildcard *.c *.h fuzz/*) Makefile
	mkdir -p $(OUT)
	gcc -std=gnu11 -D_GNU_SOURCE -U_FORTIFY_SOURCE -Og -g -Wall -Wextra -Werror -no-pie -include fuzz/compat.h \
		-fsanitize=address,undefined -fno-sanitize-recover=all -Wl,--wrap=kill,--wrap=wait4 \
		-o $@.$$$$ fuzz/harness.c $(FUZZED) && mv $@.$$$$ $@
