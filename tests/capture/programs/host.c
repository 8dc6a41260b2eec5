/* A program that is not linked to MPI: host HOW LIBRARY... */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "simspt.h"

int main(int count, char **words)
{
    const char *how = words[1];
    if (!strcmp(how, "mark")) {
        for (int i = 2; i < count; i++) {
            simspt_begin(words[i]);
            for (volatile int step = 0; step < 2000000;) step++;
            simspt_end(words[i]);
        }
        return 0;
    }
    if (!strcmp(how, "ask")) {
        simspt_point("asking");
        return dlsym(RTLD_DEFAULT, "MPI_Init") || !dlerror() || !dlsym(RTLD_NEXT, "simspt_mark");
    }
    for (int i = 2; i < count; i++) {
        void *library = dlopen(words[i], RTLD_LAZY | (strcmp(how, "deep") ? 0 : RTLD_DEEPBIND));
        if (!strcmp(how, "handle")) { /* MPICH's world is a number. */
            ((int (*)(void *, void *))dlsym(library, "MPI_Init"))(NULL, NULL);
            ((int (*)(int))dlsym(library, "MPI_Barrier"))(0x44000000);
            return ((int (*)(void))dlsym(library, "MPI_Finalize"))();
        }
        ((void (*)(void))dlsym(library, "entry"))();
        if (strcmp(how, "close")) continue;
        dlclose(library);
        simspt_point("closed");
        if (dlopen(words[i], RTLD_LAZY | RTLD_NOLOAD)) return 1;
    }
    return 0;
}
