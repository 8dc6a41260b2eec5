#include "probe.h"

#include <dlfcn.h>
#include <stdlib.h>

#include "python_api.h"

struct python_api py;

bool simspt_find_python(void)
{
    static enum { UNKNOWN, ABSENT, FOUND } interpreter;
    if (interpreter != UNKNOWN) return interpreter == FOUND;
#define FIND_OBJECT(name) && (py.name = dlsym(RTLD_DEFAULT, #name))
#define FIND_FUNCTION(result, name, parameters) FIND_OBJECT(name)
    bool found = true EACH_PYTHON_FUNCTION(FIND_FUNCTION) EACH_PYTHON_OBJECT(FIND_OBJECT);
    if (found) py.minor = atoi(py.Py_GetVersion() + sizeof "3");
    else dlerror();
    interpreter = found ? FOUND : ABSENT;
    return found;
}
