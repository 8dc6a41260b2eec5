/* A user's own OMPT tool. It counts tasks, and keeps a number of its own with each. */
#include <omp-tools.h>
#include <stdio.h>

static _Atomic unsigned long threads, made, ended;

static void on_thread(void) { threads++; }

static void on_create(ompt_data_t *parent, const ompt_frame_t *frame, ompt_data_t *task)
{
    task->value = ++made;
}

static void on_schedule(ompt_data_t *prior, ompt_task_status_t status)
{
    if (status == ompt_task_complete) ended += prior->value;
}

static int initialize(ompt_function_lookup_t lookup, int device, ompt_data_t *data)
{
    ompt_set_callback_t set = (ompt_set_callback_t)lookup("ompt_set_callback");
    set(ompt_callback_thread_begin, on_thread);
    set(ompt_callback_task_create, (ompt_callback_t)on_create);
    set(ompt_callback_task_schedule, (ompt_callback_t)on_schedule);
    return 1;
}

static void finalize(ompt_data_t *data) { printf("%lu %lu %lu\n", threads, made, ended); }

ompt_start_tool_result_t *ompt_start_tool(unsigned version, const char *runtime)
{
    static ompt_start_tool_result_t tool = {initialize, finalize};
    return &tool;
}
