// A wait for a future, a wait in the kernel that ends in a sleep, and a future that is ready.
#include <future>
#include <sys/syscall.h>
#include <simspt.h>
#include <unistd.h>

__attribute__((noinline)) static int doze(int ms) { return usleep(1000 * ms) + 1; }
__attribute__((noinline)) static int tidy(int ms) { return usleep(1000 * ms) + 2; }

int main()
{
    std::promise<void> asked, answered;
    std::packaged_task<void()> task([] { simspt_point("answer again"); });
    std::future<void> again = task.get_future();
    std::thread helper([&] {
        asked.get_future().wait();
        doze(300);
        simspt_point("answer");
        answered.set_value();
        std::packaged_task<void()>(std::move(task))();
    });
    asked.set_value();
    answered.get_future().wait();
    simspt_point("use");
    timespec unseen = {0, 100000000};
    syscall(SYS_nanosleep, &unseen, nullptr);
    tidy(20);
    again.get();
    simspt_point("use again");
    helper.join();
}
