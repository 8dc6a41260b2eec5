/* The files that a process's arguments name, as they are when it begins and when it ends. One that
 * a step of a build made and a later step names shows that the later one needed it. */
#include "tree.h"

#include <errno.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>

enum { MOST_FILES = 512 };

static bool note_file(const char *name, size_t length, bool is_ending)
{
    char path[PATH_MAX];
    struct stat file;
    if (!length || length >= sizeof path || *name == '-') return false;
    *(char *)mempcpy(path, name, length) = '\0';
    if (stat(path, &file) || !S_ISREG(file.st_mode)) return true;
    uint64_t changed = (uint64_t)file.st_mtim.tv_sec * 1000000000 + (uint64_t)file.st_mtim.tv_nsec;
    simspt_detail((enum thread_record)RECORD_FILE, is_ending, simspt_file_key(&file), changed, 0);
    return true;
}

/* The arguments lie end to end. A shell's command is one of them, and is split into words. */
void simspt_note_named_files(char *const *arguments)
{
    static const char *first, *end;
    if (arguments && (first = *arguments)) {
        for (end = first; *arguments == end; arguments++) end += strlen(end) + 1;
    }
    if (!simspt_self.buffer || !simspt_follows_tree()) return;
    int saved_errno = errno, looks = 0;
    simspt_self.depth++;
    for (const char *word = first, *at = first; at != end && looks < MOST_FILES; at++) {
        if (!strchr(" \t\n;|&<>()'\"=", *at)) continue; /* It finds the final zero too. */
        looks += note_file(word, (size_t)(at - word), !arguments);
        word = at + 1;
    }
    simspt_self.depth--;
    errno = saved_errno;
}
