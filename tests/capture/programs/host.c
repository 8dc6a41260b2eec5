/* A program that is not linked to MPI: host HOW LIBRARY... */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "simspt.h"

int MPI_Init(int *, char ***) __attribute__((weak));
void omp_set_lock(void *) __attribute__((weak));

static int finds(const char *name)
{
    return dlsym(RTLD_DEFAULT, name) || !dlerror() || dlsym(dlopen(NULL, RTLD_LAZY), name);
}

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
        if (MPI_Init || omp_set_lock || finds("MPI_Init") || finds("GOMP_parallel")) return 1;
        int (*has_mpi)(void) = dlsym(dlopen(words[2], RTLD_LAZY), "has_mpi");
        return has_mpi() || !dlsym(RTLD_NEXT, "simspt_mark");
    }
    if (!strcmp(how, "reopen")) {
        for (int i = 0; i < 100; i++) {
            void *library = dlopen(words[2 + i % (count - 2)], RTLD_LAZY);
            if (!library || dlclose(library)) return 1;
        }
        simspt_point("reopened");
        return 0;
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
